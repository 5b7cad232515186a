"""`mesh doctor`: says what is wrong with a running or an ended job."""

import argparse
import dataclasses

from mesh_client.cli import connect, display, past


def add_commands(add_command: connect.AddCommand) -> None:
    parser = add_command("doctor", _doctor, help="say what is wrong with a running or ended job")
    connect.add_job_options(parser, json=True, past=True)


def _doctor(options: argparse.Namespace) -> int:
    from mesh_client.doctor import diagnose  # The other commands start sooner without it.

    history = past.history_of(options)
    findings, job = diagnose(history), history.job()
    if options.json:
        found = list(map(dataclasses.asdict, findings))
        display.print_json({"job": job.id, "outcome": past.outcome_word(job), "findings": found})
    else:
        print(past.heading(job))
        for finding in findings:
            print(
                f"\n{finding.summary}", *finding.evidence, f"Next: {finding.advice}", sep="\n    "
            )
        if not findings:
            print("Nothing wrong was found.")
    return 1 if findings else 0
