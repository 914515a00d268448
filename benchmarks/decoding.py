"""Drives a fused LLM in onnxruntime as `benchmarks.llama.Model` drives llama.cpp."""

import numpy as np

import arena


def open_variant(store, path, bits, threads):
    def configure(options):
        options.intra_op_num_threads = threads

    return arena.jit.Loader(store).compile(path, bits=bits).session(configure=configure)


class Model:
    """One sequence of up to `context` tokens. Its cache is both past and present, so it is never
    copied. `length` is how many tokens are in it."""

    def __init__(self, session, head_size=64, context=1024):
        self._session, self._binding = session, session.io_binding()
        self._logits = np.empty((1, 1, session.get_outputs()[0].shape[-1]), "f4")
        self._mask = np.ones((1, context), "i8")
        self._bind_output("logits", self._logits)
        self._caches = []
        for past in session.get_inputs()[2:]:
            cache = np.zeros((1, past.shape[1], context, head_size), "f4")
            self._binding.bind_cpu_input(past.name, cache)
            self._bind_output(past.name.replace("past_key_values", "present"), cache)
            self._caches.append(cache)
        self.length = 0

    def _bind_output(self, name, array):
        self._binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def rewind(self, length=0):
        """Forget all tokens after the first `length`."""
        self.length = length

    def decode(self, tokens):
        """Append tokens. Gives a row of logits for the last."""
        self.length += len(tokens)
        self._binding.bind_cpu_input("input_ids", np.array([tokens], "i8"))
        self._binding.bind_cpu_input("attention_mask", self._mask[:, : self.length])
        self._session.run_with_iobinding(self._binding)
        return self._logits[0].copy()
