"""The example Transformers in plain NumPy, with a loop over tokens for the experts."""

import numpy as np


def under(weights, prefix, layer=None):
    """The weights in one scope, by the rest of their names."""
    found = {name.removeprefix(f"{prefix}."): w for name, w in weights.items() if name.startswith(f"{prefix}.")}
    return found if layer is None else {name: w[layer] for name, w in found.items()}


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def cross_entropy(logits, labels, mask):
    return -np.log(np.take_along_axis(softmax(logits[mask]), labels[mask][:, None], -1)).mean()


def counted_and_context(v):
    """The labels that count, and the tokens that come no later than one of them."""
    counted = v["mask"] & (v["labels"] >= 0)
    return counted, np.logical_or.accumulate(counted[:, ::-1], axis=1)[:, ::-1]


def rotated(x, base):
    half = x.shape[-1] // 2
    turns = np.exp(1j * np.arange(x.shape[1])[:, None, None] / base ** (np.arange(half) / half))
    points = (x[..., :half] + 1j * x[..., half:]) * turns
    return np.concatenate([points.real, points.imag], -1)


def attention(w, x, memory, visible, rope_base=None):
    q, k, v = (np.tensordot(a, w[f"w{n}"], 1) + w.get(f"b{n}", 0) for n, a in zip("qkv", (x, memory, memory)))
    if rope_base:
        q, k = rotated(q, rope_base), rotated(k, rope_base)
    k, v = (np.repeat(a, q.shape[2] // a.shape[2], axis=2) for a in (k, v))
    scores = np.where(visible, np.einsum("btnd,bsnd->bnts", q, k) / np.sqrt(q.shape[-1]), -1e30)
    return np.tensordot(np.einsum("bnts,bsnd->btnd", softmax(scores), v), w["wo"], 2) + w.get("bo", 0)


def layer_norm(w, x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * w["scale"] + w["bias"]


def top2_experts(w, x, real):
    """The layer's result, its balance loss, each expert's load and the number of dropped choices."""
    gates = softmax(x @ w["gates.w"])
    count = gates.shape[-1]
    capacity, order = -(-2 * x.shape[1] // count), np.argsort(-gates, -1)
    y, taken, losses = np.zeros_like(x), np.zeros((len(x), count), int), []
    for g in np.flatnonzero(real.any(1)):
        for rank in range(2):
            for s in np.flatnonzero(real[g]):
                e = order[g, s, rank]
                if taken[g, e] < capacity:
                    taken[g, e] += 1
                    weight = gates[g, s, e] / gates[g, s, order[g, s, :2]].sum()
                    y[g, s] += weight * np.maximum(x[g, s] @ w["experts.wi"][e], 0) @ w["experts.wo"][e]
        firsts = np.bincount(order[g, real[g], 0], minlength=count) / real[g].sum()
        losses.append(count * firsts @ gates[g, real[g]].mean(0))
    return y, np.mean(losses), taken.sum(0), 2 * real.sum() - taken.sum()


def gshard(v):
    statistics = []

    def stack(name, table, ids, real, memory=None):
        length, width = ids.shape[1], table.shape[1]
        angles = np.arange(length)[:, None] / 10000 ** (np.arange(0, width, 2) / width)
        h = table[ids] * np.sqrt(width) + np.concatenate([np.sin(angles), np.cos(angles)], -1)
        source_keys = v["source_mask"][:, None, None]
        for pair in range(len(v[f"{name}.pair.dense.norm.scale"])):
            for kind in ("dense", "sparse"):
                w = under(v, f"{name}.pair.{kind}", pair)
                n = layer_norm(under(w, "attend.self_norm"), h)
                h = h + attention(
                    under(w, "attend.self"), n, n, source_keys if memory is None else np.tri(length, dtype=bool)
                )
                if memory is not None:
                    n = layer_norm(under(w, "attend.cross_norm"), h)
                    h = h + attention(under(w, "attend.cross"), n, memory, source_keys)
                n = layer_norm(under(w, "norm"), h)
                if kind == "dense":
                    h = h + np.maximum(n @ w["feed_forward.wi"], 0) @ w["feed_forward.wo"]
                else:
                    y, aux_loss, load, dropped = top2_experts(w, n, real)
                    statistics.append((aux_loss, load, dropped, np.ptp(load) / real.sum()))
                    h = h + y
        return layer_norm(under(v, f"{name}.norm"), h)

    memory = stack("encoder", v["source_table"], v["source"], v["source_mask"])
    counted, context = counted_and_context(v)
    decoded = stack("decoder", v["target_table"], v["target"], context, memory)
    return outputs(cross_entropy(decoded @ v["target_table"].T, v["labels"], counted), statistics)


def rms_norm(scale, x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale


def swiglu(w, x):
    gate = x @ w["wi"]
    return (gate / (1 + np.exp(-gate)) * (x @ w["wu"])) @ w["wo"]


def pangu(v, groups=8):
    h, (counted, real), statistics = v["embedding"][v["tokens"]], counted_and_context(v), []
    for layer in range(len(v["layer.attend_norm.scale"])):
        w = under(v, "layer", layer)
        n = rms_norm(w["attend_norm.scale"], h)
        h = h + attention(under(w, "attend.self"), n, n, np.tri(h.shape[1], dtype=bool), rope_base=16e6)
        n, w = rms_norm(w["mixture_norm.scale"], h), under(w, "mixture")
        gates, h = softmax(n @ w["gates.w"]), h + swiglu(under(w, "shared"), n)
        load = np.zeros(gates.shape[-1], int)
        for b, s in np.argwhere(real):
            for group in np.split(np.arange(len(load)), groups):
                e = group[gates[b, s, group].argmax()]
                h[b, s] += gates[b, s, e] * w["router_scale"][e] * swiglu(under(w, "experts", e), n[b, s])
                load[e] += 1
        statistics.append((len(load) * load / load.sum() @ gates[real].mean(0), load, 0, 0))
    return outputs(cross_entropy(rms_norm(v["norm.scale"], h) @ v["unembedding"].T, v["labels"], counted), statistics)


def outputs(entropy, statistics):
    aux_loss, load, dropped, imbalance = zip(*statistics)
    return {
        "cross_entropy": entropy,
        "aux_loss": np.mean(aux_loss),
        "loss": entropy + 0.01 * np.mean(aux_loss),
        "load": sum(load),
        "dropped": sum(dropped),
        "imbalance": np.mean(imbalance),
    }
