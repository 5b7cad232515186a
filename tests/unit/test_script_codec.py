"""How the script's code travels. Each "process" here is a set of the codec's tables."""

import collections
import contextlib
import gc
import pickle
import sys
import textwrap
import types
import weakref

import pytest

from mesh_server.transport import codec
from mesh_server.transport.codec.script import guests, owners, records
from mesh_server.transport.codec.script.records import Record


class Process:
    """Runs code, encodes and decodes with a `__main__` and tables of its own."""

    def __init__(self, source=None):
        self.main = types.ModuleType("__main__")
        self._tables = {"by_id": {}, "holders": {}, "_by_target": {}}
        self._tables |= {
            "_recent": collections.deque(),
            "_released": weakref.WeakValueDictionary(),
            "_unclaimed": [] if source else [self.main],
        }
        self.run(source or "")

    @contextlib.contextmanager
    def entered(self):
        with contextlib.ExitStack() as stack:
            stack.callback(self._forget_collected_classes)  # For the real tables, at the end.
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setitem(sys.modules, "__main__", self.main)
            for name, table in self._tables.items():
                patch.setattr(owners, name, table)
            self._forget_collected_classes()
            yield

    def _forget_collected_classes(self):
        """One that died while another's tables were in place is still listed under its address."""
        for table in owners.by_id, owners._by_target:
            for key, owner in table.copy().items():
                if owner.target is None:
                    table.pop(key, None)

    def run(self, source):
        with self.entered():
            exec(textwrap.dedent(source), vars(self.main))

    def encode(self, value):
        """`value` may be an expression."""
        with self.entered():
            value = eval(value, vars(self.main)) if isinstance(value, str) else value
            return codec.flatten(*codec.encode(value))

    def decode(self, message):
        with self.entered():
            return codec.load_flat(message)

    def send(self, value, receiver):
        return receiver.decode(self.encode(value))


@pytest.fixture
def proc():
    return Process()


def test_records_follow_their_needs_and_instances_come_last():
    needs = {"a": "bc", "b": "ad", "c": "x", "d": "", "unused": "a"}
    table = {
        ("", name): Record(("", name), 1, (), tuple(("", each) for each in them), (), name == "d")
        for name, them in needs.items()
    }
    found = records.closure([("", "a")], table.get)
    assert [each.key[1] for each in found] == list("dbca")
    assert [each.key[1] for each in records.load_order(found)] == list("bcad")


def test_a_large_payload_is_packed_once_and_uncopied():
    lender = Record(("", "a"), 3, (b"pickle", bytes(1 << 20)))
    borrower = Record(("", "b"), 1, (b"other",), (), (lender,))
    packed, large = records.pack([lender, borrower])
    assert len(packed) < 200
    assert [id(each) for each in large] == [id(lender.payload[1])]
    assert records.unpack(packed, large) == [lender, borrower]


COUNTING = """
    RATE, SEEN = 1, []
    class Task:
        runs = 0
        def rate(self): return RATE
    def note(value):
        SEEN.append(value)
        return RATE, list(SEEN)
"""


def test_a_receivers_own_values_stay_until_the_script_changes_them(proc):
    script = Process(COUNTING)
    assert script.send("note", proc)("a") == (1, ["a"])
    proc.main.RATE = 5
    assert script.send("lambda: note('b')", proc)() == (5, ["a", "b"])
    script.run("RATE = 2")
    assert script.send("note", proc)("c") == (2, ["a", "b", "c"])
    script.run("SEEN.append(0)")
    assert script.send("note", proc)("d") == (2, [0, "d"])
    script.run("SEEN = [0]")
    assert script.send("note", proc)("e") == (2, [0, "e"])
    script.run("del RATE")
    with pytest.raises(NameError, match="RATE"):
        script.send("note", proc)("f")


def test_an_instance_changes_nothing_but_a_new_receiver_gets_the_present_values(proc):
    script = Process(COUNTING)
    first = script.send("Task()", proc)
    proc.main.Task.runs = 7
    for rate in (0.5, 0.25, 0.125):
        script.run(f"RATE = Task.runs = {rate}")
        again, fresh = script.send("Task()", proc), script.send("Task()", Process())
        assert (type(again), again.rate(), again.runs) == (type(first), 1, 7)
        assert (fresh.rate(), fresh.runs) == (rate, rate)
    script.run("Task.added = []")
    assert script.send("Task()", Process()).added == []
    script.run("Task.added.append(1)")
    assert script.send("Task()", Process()).added == [1]
    assert script.send("Task", proc) is type(first)
    assert (first.rate(), first.runs, first.added) == (0.125, 0.125, [1])


def test_a_late_message_does_not_bring_an_older_value_back(proc):
    script = Process("step = 1\ndef read(): return 'old', step")
    early = script.encode("read")
    script.run("step = 2\ndef read(): return 'new', step")
    assert script.send("read", proc)() == ("new", 2)
    assert proc.decode(early)() == ("old", 2)
    assert proc.main.read() == ("new", 2)


def test_what_comes_back_is_the_scripts_own(proc):
    script = Process(COUNTING)
    sent = script.send("Task(), Task, note, Task.rate, lambda: SEEN", proc)
    proc.run("RATE = Task.runs = 9")
    task, *code, seen = proc.send(sent, script)
    assert [type(task), *code] == [script.main.Task] * 2 + [script.main.note, type(task).rate]
    assert (task.rate(), task.runs) == (1, 0)
    assert seen() is script.main.SEEN


def test_a_proc_passes_on_the_scripts_values_and_not_its_own(proc):
    script = Process(COUNTING)
    task = script.send("Task()", proc)
    proc.run("import threading; RATE = Task.runs = threading.Lock()")
    passed = proc.send(task, third := Process())
    assert (passed.rate(), passed.runs) == (1, 0)
    assert type(script.send("Task()", third)) is type(passed)


def test_an_instance_takes_only_what_its_class_uses(proc):
    script = Process(
        "DATA = bytes(1 << 20)\nclass Small: pass\ndef make(): return DATA and Small()"
    )
    assert sum(map(len, proc.encode(script.send("make", proc)()))) < 2000


def test_a_redefined_class_is_another_class(proc):
    script = Process("class Model:\n  def version(self): return 1\nkept = Model()")
    old = script.send("kept", proc)
    script.run("class Model:\n  def version(self): return 2")
    new = script.send("Model()", proc)
    assert (old.version(), new.version(), script.send("kept", proc).version()) == (1, 2, 1)
    assert proc.main.Model is type(new)


def test_globals_that_share_objects_still_do_when_they_arrive_apart(proc):
    script = Process("""
        class Box:
            def __init__(self, item): self.item = item
        UNSET = object()
        MODEL = Box([Box(1)])
        OPTIMIZER = {"parameters": list(MODEL.item), "default": UNSET}
        def is_unset(value=UNSET): return value is UNSET
    """)
    script.send("lambda: (MODEL, UNSET)", proc)()[0].item[0].item = 2
    script.send("lambda: OPTIMIZER", proc)
    third = Process()
    proc.send(script.send("lambda: (OPTIMIZER, MODEL, is_unset)", proc), third)
    for main in (proc.main, third.main):
        assert main.OPTIMIZER["parameters"][0] is main.MODEL.item[0]
        assert main.is_unset()
        assert main.is_unset(main.OPTIMIZER["default"])
    assert (proc.main.MODEL.item[0].item, third.main.MODEL.item[0].item) == (2, 1)


KINDS = {
    "dataclass": """
        @dataclasses.dataclass(frozen=True, slots=True)
        class Inner:
            size: int = 1
            def is_default(self): return self == DEFAULT
        DEFAULT = Inner(3)
        @dataclasses.dataclass
        class Config:
            name: str
            inner: Inner = DEFAULT
            tags: list = dataclasses.field(default_factory=list)
        def check():
            config = dataclasses.replace(Config("a"), name="b")
            assert dataclasses.asdict(config) == {"name": "b", "inner": {"size": 3}, "tags": []}
            assert dataclasses.fields(Config)[0].default is dataclasses.MISSING
            assert config.inner is DEFAULT and DEFAULT.is_default()
            assert not hasattr(DEFAULT, "__dict__")
            assert repr(config) == "Config(name='b', inner=Inner(size=3), tags=[])"
            return config
    """,
    "enum": """
        class Planet(enum.Enum):
            EARTH = 6, 2
            HOME = 6, 2
            def __init__(self, mass, radius): self.mass, self.radius = mass, radius
            @property
            def density(self): return self.mass / self.radius
        class Mode(enum.IntFlag):
            READ = enum.auto()
            WRITE = enum.auto()
        class Name(enum.StrEnum):
            ADAM = enum.auto()
            @classmethod
            def _missing_(cls, value): return cls(value.lower())
        def check():
            assert Planet.HOME is Planet.EARTH is Planet((6, 2)) and Planet.EARTH.density == 3
            assert Name("ADAM") == "adam" and list(Mode) == [1, 2]
            return Planet.EARTH, Mode.READ | Mode.WRITE, Name.ADAM
    """,
    "tuples and typing": """
        Pair = collections.namedtuple("Pair", "left right", defaults=[0])
        T, Id = typing.TypeVar("T"), typing.NewType("Id", int)
        class Point(typing.NamedTuple, typing.Generic[T]):
            x: T
            y: Id = 2
            def total(self): return self.x + self.y
        class Row(typing.TypedDict, total=False):
            point: Point[int]
        @typing.runtime_checkable
        class Summable(typing.Protocol):
            def total(self): ...
        P, Ts = typing.ParamSpec("P"), typing.TypeVarTuple("Ts")
        def forward(*args: P.args, **kwargs: P.kwargs) -> tuple[*Ts]: return args
        def check():
            assert forward(1) == (1,) and forward.__annotations__["args"].__origin__.__name__ == "P"
            assert Point[int](1)._replace(y=Id(5)).total() == 6 and isinstance(Point(1), Summable)
            assert Row(point=1) == {"point": 1} and Row.__optional_keys__ == {"point"}
            return Pair(1), Point(1)
    """,
    "inheritance": """
        class Shape(abc.ABC):
            class Error(ValueError): pass
            @abc.abstractmethod
            def area(self): return 1
        class Square(Shape):
            def area(self): return super().area() + 1
            @functools.cached_property
            def side(self): return self.unit() * 2
            @staticmethod
            def unit(): return 4
        Shape.register(int)
        def check():
            assert (Square().area(), Square().side) == (2, 8) and isinstance(1, Shape)
            assert Shape.__abstractmethods__ == {"area"}
            return Shape.Error, Square.unit
    """,
    "registering hooks": """
        CREATED = []
        class Meta(type):
            def __new__(meta, name, bases, body, **options):
                CREATED.append(body["label"])
                return super().__new__(meta, name, bases, body, **options)
        class Plugin(metaclass=Meta):
            label, known = "base", {}
            def __init_subclass__(cls, *, key): cls.known[key] = cls
        first = Plugin
        class Csv(Plugin, key="c"):
            label = "csv"
        def check():
            assert CREATED == ["base", "csv"] and Plugin.known == {"c": Csv} and type(Csv) is Meta
            class Later(Plugin, key="l"):
                label = "later"
            assert Plugin.known["l"] is Later
            return Csv
    """,
    "closures and decorators": """
        def counter():
            count = 0
            def add():
                nonlocal count
                count += 1
            return add, lambda: count
        add, read = counter()
        class Registry(list):
            def counted(self, function):
                @functools.wraps(function)
                def wrapper():
                    self.append("called")
                    return function()
                self.append(wrapper)
                return wrapper
        REGISTRY = Registry()
        @REGISTRY.counted
        def work(): return 3
        def check():
            add(), add()
            assert (read(), REGISTRY[0](), work(), REGISTRY[1:]) == (2, 3, 3, ["called"] * 2)
            return work
    """,
    "functools": """
        @functools.lru_cache(maxsize=50, typed=True)
        def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        class Leaf:
            @functools.singledispatchmethod
            def kind(self, value): return "any"
            @kind.register
            def _(self, value: int): return "int"
        @functools.singledispatch
        def describe(value): return "any"
        @describe.register
        def _(value: Leaf): return "leaf"
        def check():
            assert (fibonacci(40), fibonacci.cache_info().maxsize) == (102334155, 50)
            assert [describe(1), describe(Leaf()), Leaf().kind(1)] == ["any", "leaf", "int"]
            return fibonacci, describe
    """,
    "submodules and class bodies": """
        import xml.dom.minidom
        SIZE = 3
        def check():
            class Local:
                size = SIZE
            assert xml.dom.minidom.parseString("<a/>") and Local.size == 3
    """,
}


@pytest.mark.parametrize("is_passed_on", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_definition_works_as_in_the_script(proc, kind, is_passed_on):
    imports = "import abc, collections, dataclasses, enum, functools, typing"
    script = Process(imports + textwrap.dedent(KINDS[kind]))
    if hasattr(script.main, "first"):
        script.send("first", proc)
    check = script.send("check", proc)
    if is_passed_on:
        check = proc.send(check, proc := Process())
    with proc.entered():
        result = check()
        saved = pickle.dumps(result)
    assert script.send("check", proc) is check
    with script.entered():
        expected = script.main.check()
        assert pickle.loads(saved) == expected
    assert proc.send(result, script) == expected


def test_local_classes_are_not_kept_for_ever(proc, monkeypatch):
    monkeypatch.setattr(owners, "KEPT_LOCAL_CLASSES", 2)
    script = Process("""
        def make():
            class Local:
                def __init__(self): super().__init__()
            return Local()
    """)
    made = [script.main.make() for _ in range(5)]
    copies = [weakref.ref(type(script.send(each, proc))) for each in made]
    originals = [weakref.ref(type(each)) for each in made]
    del made
    gc.collect()
    assert [bool(each()) for each in copies] == [False, False, False, True, True]
    assert not any(each() for each in originals)


def test_a_guest_that_comes_back_finds_what_was_kept_and_resends_the_rest(proc, monkeypatch):
    watched = []
    monkeypatch.setattr(guests, "watchers", {"job": watched.append})
    monkeypatch.setattr(guests, "_watched", set())
    monkeypatch.setattr(owners._Script, "visits", (("job", 1),))
    script = Process(
        COUNTING
        + """
    def make():
        class Local: pass
        return Local
    LOCAL = make()
    """
    )
    note = script.send("note", proc)
    local = weakref.ref(script.send("LOCAL", proc))
    assert note("a") == (1, ["a"])
    with proc.entered():
        guests.on_left(("job", 1))
        guests.collect()
    assert local() is None

    monkeypatch.setattr(owners._Script, "visits", (("job", 2),))
    assert script.send("LOCAL", proc).__name__ == "Local"
    assert script.send("note", proc) is note and note("b") == (1, ["a", "b"])
    assert watched == [("job", 1), ("job", 2)]


def test_a_global_that_cannot_be_pickled_is_named_and_can_be_mended(proc):
    script = Process("""
        import functools, threading
        STATE = {"lock": threading.Lock()}
        @functools.cache
        def helper(): return STATE
        class User:
            def use(self): return helper()
    """)
    with pytest.raises(TypeError, match=r"use -> global 'helper'.*global 'STATE'\['lock'\]"):
        script.encode("User()")
    script.run("STATE.clear()")
    assert script.send("User()", proc).use() == {}


def test_an_install_that_failed_is_finished_by_the_next_message(proc, monkeypatch):
    monkeypatch.setitem(sys.modules, "optional", types.ModuleType("optional"))
    script = Process("import optional\nclass User:\n  def use(self): return optional.__name__")
    message = script.encode("User()")
    with monkeypatch.context() as patch, pytest.raises(ModuleNotFoundError):
        patch.delitem(sys.modules, "optional")
        proc.decode(message)
    assert proc.decode(message).use() == "optional"


def test_a_send_that_interrupts_another_leaves_the_latest_value(proc):
    script = Process("""
        class Interrupting:
            def __reduce__(self):
                if HANDLERS: HANDLERS.pop()()
                return int, ()
        HANDLERS, STATE = [], [1, Interrupting()]
    """)
    messages = []

    def handler():
        script.main.STATE[0] = 2
        messages.append(script.encode("lambda: STATE"))

    script.main.HANDLERS.append(handler)
    script.run("del Interrupting")
    messages.append(script.encode("lambda: STATE"))
    assert [proc.decode(each)() for each in messages] == [[2, 0], [2, 0]]
