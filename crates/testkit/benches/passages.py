"""Random English passages whose length in tokens is known."""

import random

# Each is one token of BERT's uncased vocabulary.
WORDS = """
the of and to in is that for with as on by from at which their are was be this have not or an they more other when
river mountain forest village harbour bridge market school library garden station museum island valley city road
water energy history language music science government company weather engine signal network memory pressure light
people children farmers doctors students workers visitors scientists winter summer morning century year distance
build carry measure explain discover travel protect produce describe remember follow change open grow reach return
ancient modern small large quiet important different common difficult northern public natural early several bright
""".split()
PASSAGE_TOKENS = (10, 250)
SENTENCE_TOKENS = 15


def text(rng: random.Random, tokens: int) -> str:
    """Sentences of this many tokens in all, counting the two special ones."""
    sentences = [min(SENTENCE_TOKENS, left) for left in range(tokens - 2, 0, -SENTENCE_TOKENS)]
    return " ".join(" ".join(rng.choices(WORDS, k=length - 1)).capitalize() + "." for length in sentences)
