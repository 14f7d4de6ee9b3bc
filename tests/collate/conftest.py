import pytest
import torch
from transformers import modeling_flash_attention_utils as flash


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, torch's threads spend more time waiting for each other than working."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    """The collator's batch depends on the number of GPUs, so the tests choose that number themselves."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def attend(q, k, v, causal, softmax_scale, window_size=(-1, -1), softcap=None, s_aux=None):
    """Attention within one sequence, whose tensors are (tokens, heads, size), as flash attention defines it."""
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], dim=1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    back = torch.arange(len(q))[:, None] - torch.arange(len(k))
    hidden = (back < 0) & causal
    if window_size[0] >= 0:
        hidden |= (back > window_size[0]) | (-back > window_size[1])
    sink = torch.full((q.shape[1],), -torch.inf) if s_aux is None else s_aux
    scores = torch.cat([scores.masked_fill(hidden, -torch.inf), sink[:, None, None].expand(-1, len(q), 1)], dim=2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], v)


@pytest.fixture(autouse=True)
def flash_calls(monkeypatch):
    """Put CPU kernels in place of flash attention's two. Gives a list that gets each call's `causal`."""
    calls = []

    def dense(q, k, v, **options):
        calls.append(options["causal"])
        return torch.stack([attend(*row, **options) for row in zip(q, k, v, strict=True)])

    # transformers passes only the options that it finds in this signature.
    def varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, softmax_scale,
        window_size=(-1, -1), softcap=None, s_aux=None,
    ):  # fmt: skip
        calls.append(causal)
        assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
        assert cu_seqlens_q[0] == 0
        assert (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max()) == (max_seqlen_q, max_seqlen_k)
        sizes = [bounds.diff().tolist() for bounds in (cu_seqlens_q, cu_seqlens_k, cu_seqlens_k)]
        pieces = zip(*map(torch.split, (q, k, v), sizes), strict=True)
        return torch.cat([attend(*piece, causal, softmax_scale, window_size, softcap, s_aux) for piece in pieces])

    kernels = dense, varlen, None, flash._pad_input, flash._unpad_input
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: kernels)
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    return calls
