"""Text for a language model: mix corpora, tokenise, pack, stop, and resume with a new mix."""

import itertools
import json
import random
import tempfile
from pathlib import Path

import numpy as np

import headrace as hr

LENGTH, BATCH_SIZE, END_OF_TEXT = 512, 8, 257
RANK, RANKS = 0, 1

WORDS = {
    "prose": ["the", "river", "turns", "an", "old", "wheel", "beside", "a", "quiet", "mill"],
    "code": ["def", "flow(x):", "return", "x", "+", "1", "if", "else", "None"],
    "sums": ["1", "2", "3", "5", "8", "+", "-", "="],
}


def write_corpora(folder):
    """Made-up documents, one a line, in place of real ones."""
    rng = random.Random(0)
    for name, words in WORDS.items():
        texts = (" ".join(rng.choices(words, k=rng.randint(5, 60))) for _ in range(5000))
        lines = (json.dumps({"corpus": name, "text": text}) + "\n" for text in texts)
        (folder / f"{name}.jsonl").write_text("".join(lines))


def tokenise(document):
    """Bytes stand in for a real vocabulary. They start at 1, since 0 is padding."""
    codes = np.frombuffer(document["text"].encode(), np.uint8)[: LENGTH - 1].astype(np.int32)
    tokens = np.append(codes + 1, np.int32(END_OF_TEXT))
    corpus = list(WORDS).index(document["corpus"])
    return {"tokens": tokens, "corpus": np.full(len(tokens), corpus, np.int8)}


def pipeline(folder, weights):
    # Each corpus is sharded before the mix, so that every rank can change the mix on its own.
    corpora = {
        name: hr.jsonl(folder / f"{name}.jsonl").shuffle().shard(RANK, RANKS, remainder="keep")
        for name in weights
    }
    return hr.mix(corpora, weights).map(tokenise).pack(LENGTH).batch(BATCH_SIZE)


def train(loader, steps):
    """A model would attend within each of `segment_ids`, and take no loss where that is 0."""
    batches = list(itertools.islice(loader, steps))
    ids, positions, corpus = (
        np.concatenate([batch[field] for batch in batches])
        for field in ("segment_ids", "positions", "corpus")
    )
    documents = np.bincount(corpus[(ids > 0) & (positions == 0)], minlength=len(WORDS))
    shares = zip(WORDS, documents / documents.sum(), strict=True)
    listed = ", ".join(f"{name} {share:.0%}" for name, share in shares)
    print(f"  {steps} steps, rows {(ids > 0).mean():.1%} full. Documents: {listed}")
    return np.stack([batch["tokens"] for batch in batches])


with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    write_corpora(folder)
    checkpoint, weights = folder / "loader.json", {"prose": 0.7, "code": 0.3}

    print("A run that saves its place halfway:")
    with pipeline(folder, weights).prefetch() as loader:
        batches = iter(loader)
        train(batches, 50)
        checkpoint.write_text(json.dumps(loader.state_dict()))
        unbroken = train(batches, 50)

    print(f"Resumed from those {checkpoint.stat().st_size} bytes, on another number of workers:")
    with pipeline(folder, weights).prefetch(workers=1) as loader:
        loader.load_state_dict(json.loads(checkpoint.read_text()))
        same = np.array_equal(train(loader, 50), unbroken)
    print(f"  The batches are {'the same' if same else 'DIFFERENT'}.")

    print("Resumed with new weights and a new corpus. The others go on where they were:")
    with pipeline(folder, {"prose": 0.4, "code": 0.4, "sums": 0.2}).prefetch() as loader:
        loader.load_state_dict(json.loads(checkpoint.read_text()))
        train(loader, 50)
