"""Tiny Hugging Face models, so that the examples' tests download nothing."""


def save_llama(folder, tokenizer, eos_token=None, **sizes):
    """Write a `tokenizers.Tokenizer`, and a Llama for it with the same random weights each time."""
    import torch
    import transformers

    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=eos_token)
    wrapped.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(), tie_word_embeddings=True, **sizes
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
