"""Decoding with drafts against decoding without. Usage: speculation.py BINARY [MODEL [DRAFT_MODEL]]

The servers take turns, so that drift in the machine's speed hits both. Their texts must be the same.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from server import DEFAULT_MODEL, post, serving

DRAFT_TARGET = "speculative_config: {decoding_type: Draft_Target, speculative_model: %s, max_draft_len: 5}"
NGRAM = "speculative_config: {decoding_type: NGram, max_draft_len: %d, max_matching_ngram_size: 3}"
ROUNDS, MAX_TOKENS = 3, 200
CODE = """def summarize_orders(orders, tax_rate=0.2):
    \"\"\"Return the totals of a list of orders, grouped by customer.\"\"\"
    totals = {}
    for order in orders:
        if order.get("cancelled"):
            continue
        customer = order["customer"].strip().lower()
        amount = sum(item["price"] * item["quantity"] for item in order["items"])
        if order.get("coupon"):
            amount -= min(amount, order["coupon"]["value"])
        totals[customer] = totals.get(customer, 0) + round(amount * (1 + tax_rate), 2)
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [{"customer": name, "total": total} for name, total in ranked]
"""
EDIT = f"```python\n{CODE}```\n\nRewrite this function with the default tax_rate changed to 0.25. Give the whole code."
CHATS = [
    "Write a short story about a lighthouse keeper.",
    "Why did the Roman Empire fall?",
    "What should I think about before I adopt a dog?",
    "Explain how vaccines work to a curious child.",
]
# The prompts, the temperature, and whether the prompts are sent at once.
WORKLOADS = {
    "copy and edit": ([EDIT], 0.0, False),
    "chat, greedy": (CHATS[:2], 0.0, False),
    "chat, sampled": (CHATS[2:], 1.0, False),
    "eight chats at once": (CHATS * 2, 0.7, True),
}


def run(url: str, prompts: list[str], temperature: float, at_once: bool) -> tuple[float, list[str]]:
    """Tokens a second, and the texts. The prompts are cached first, so that what is timed is decoding."""

    def ask(seed: int, max_tokens: int = MAX_TOKENS) -> tuple[int, str]:
        body = {"messages": [{"role": "user", "content": prompts[seed]}], "temperature": temperature, "seed": seed}
        reply = post(f"{url}/v1/chat/completions", {**body, "max_tokens": max_tokens})
        return reply["usage"]["completion_tokens"], reply["choices"][0]["message"]["content"]

    for seed in range(len(prompts)):
        ask(seed, 1)
    start = time.perf_counter()
    with ThreadPoolExecutor(len(prompts) if at_once else 1) as pool:
        counts, texts = zip(*pool.map(ask, range(len(prompts))), strict=True)
    return sum(counts) / (time.perf_counter() - start), list(texts)


def main(binary: str, model: str = DEFAULT_MODEL, draft_model: str | None = None) -> None:
    configs = {f"NGram of {length}": NGRAM % length for length in (4, 11)}
    workloads = WORKLOADS
    if draft_model:
        configs = {"draft model": DRAFT_TARGET % draft_model}
        workloads = {**WORKLOADS, "chat, greedy": (CHATS, 0.0, False), "eight greedy chats": (CHATS * 2, 0.0, True)}
    with ExitStack() as servers:
        urls = [servers.enter_context(serving(binary, model, config)) for config in ["", *configs.values()]]
        print(f"{'':22}{'plain tokens/s':>16}" + "".join(f"{name:>14}" for name in configs))
        for name, workload in workloads.items():
            rounds = [[run(url, *workload) for url in urls] for _ in range(ROUNDS)]
            if any(texts != runs[0][1] for runs in rounds for _, texts in runs):
                sys.exit(f"{name}: drafting changed the text")
            speed = statistics.median(runs[0][0] for runs in rounds)
            ratios = [
                statistics.median(runs[index][0] / runs[0][0] for runs in rounds) for index in range(1, len(urls))
            ]
            print(f"{name:22}{speed:16.1f}" + "".join(f"{ratio:14.2f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
