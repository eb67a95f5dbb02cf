"""Where each query's attention goes."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mmfuse.backends import Attend
from mmfuse.fusion import JointFusion
from mmfuse.stream import Stream, given_streams
from mmfuse.timeline import take


class AttentionShares(NamedTuple):
    """Shares of attention. Together they sum to 1 for a present query, and are 0 for an absent one."""

    #: By name, for every stream of the module.
    streams: dict[str, Tensor]
    #: What went to query tokens, the query's own included.
    queries: Tensor


@torch.no_grad()
def attention_shares(
    fusion: JointFusion,
    streams: Mapping[str, Stream | None],
    query_times: Tensor,
    query_mask: Tensor | None = None,
    *,
    average: bool = True,
) -> AttentionShares:
    """Return each query's share of attention per stream, in linear memory.

    This is direct attention: from the second layer on, tokens also carry what they have read from other streams.

    Args:
        fusion: in eval mode, unless its ``dropout`` is 0. Modality dropout is not applied.
        streams: as for the module itself, like ``query_times`` and ``query_mask``.
        average: over layers and heads, to ``[B, Q]``; otherwise shares are ``[B, Q, depth, heads]``.

    Example:
        >>> fusion = JointFusion({"audio": 8, "video": 8}, time_unit=0.04).eval()
        >>> shares = attention_shares(fusion, {"audio": Stream(torch.randn(1, 50, 8), rate=50)}, torch.tensor([0.5]))
        >>> shares.streams["video"], (shares.streams["audio"] + shares.queries).round(decimals=4)
        (tensor([[0.]]), tensor([[1.]]))
    """
    given = given_streams(streams)
    tokens, order, body, last, rows = fusion._arrange(given, query_times, query_mask)
    lengths = [given[name].features.shape[1] if name in given else 0 for name in fusion.streams] + [rows.shape[1]]
    kinds = torch.block_diag(*(tokens.new_ones(length, 1) for length in lengths))  # [N, streams + 1], one-hot
    kinds = take(kinds.expand(len(tokens), -1, -1), order)[:, None]
    found = []

    def observed(attend: Attend, queries_only: bool) -> Attend:
        def observe(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            # Attending to one-hot values sums the weights of each kind of token.
            asking, dim = q if queries_only else take(q, rows), v.shape[-1]
            parts = (torch.nn.functional.pad(part, (0, dim - part.shape[-1])) for part in kinds.split(dim, dim=-1))
            found.append(torch.cat([last(asking, k, part.to(v.dtype).expand_as(v)) for part in parts], dim=-1))
            return attend(q, k, v)

        return observe

    *earlier, final = fusion.layers
    for layer in earlier:
        tokens = layer(tokens, observed(body, False))
    final(tokens, observed(last, True), rows)
    shares = torch.stack(found)[..., : len(lengths)].float().permute(4, 1, 3, 0, 2)  # [kinds, B, Q, depth, heads]
    *by_stream, queries = shares.mean((3, 4)) if average else shares
    return AttentionShares(dict(zip(fusion.streams, by_stream, strict=True)), queries)
