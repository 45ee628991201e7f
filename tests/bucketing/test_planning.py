"""Optimal buckets, packing, and logs of sizes."""

import gzip
import itertools

import numpy as np
import pytest

import polyshape as ps
from polyshape.bucketing import planning
from polyshape.cli import sizelog

COSTS = [None, lambda n: n * n + 7, lambda n: -(-n // 8), lambda n: n + 9 * (n % 4 != 0)]


@pytest.mark.parametrize("cost", COSTS)
def test_plan_matches_brute_force(cost):
    rng = np.random.default_rng(0)

    def total(edges, sizes):
        return sum((cost or int)(min(e for e in edges if e >= size)) for size in sizes)

    for _ in range(150):
        sizes = rng.choice(rng.integers(1, 60, rng.integers(1, 11)), 30).tolist()
        count, (*smaller, largest) = int(rng.integers(1, 7)), sorted(set(sizes))
        choices = (c for k in range(count) for c in itertools.combinations(smaller, k))
        found = ps.buckets.plan(sizes, count, cost).values
        assert len(found) <= count
        assert total(found, sizes) == min(total((*c, largest), sizes) for c in choices)


def test_plan_matches_the_quadratic_recurrence_on_many_sizes():
    sizes = np.random.default_rng(0).lognormal(5, 1, 20_000).astype(int) + 1
    values, counts = np.unique(sizes, return_counts=True)
    calls = np.append(0, counts.cumsum())
    best = values * calls[1:]
    for _ in range(11):
        before = np.append(0, best)
        best = [
            (before[: j + 1] + v * (calls[j + 1] - calls[: j + 1])).min()
            for j, v in enumerate(values)
        ]
    assert sum(map(ps.buckets.plan(sizes, 12), sizes)) == best[-1]


def test_plan_takes_counts_generators_and_zero():
    assert ps.buckets.plan({3: 100, 4: 1, 9: 1}, 2).values == (3, 9)
    assert ps.buckets.plan((n for n in [0, 0, 5.0]), 9).values == (1, 5)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (([], 2), "no observed"),
        (([3, -1], 2), "number 1 must be from 0"),
        (([3, 2.5], 2), "number 1 must be an integer"),
        (([3, None], 2), "number 1 must be an integer"),
        (([[1, 2]], 2), "flat list"),
        (([3], 0), "number of buckets"),
        (({3: -1}, 1), "count of each"),
        (([3], 1, lambda n: np.nan), "finite"),
        (([3], 1, 3), "must be a function"),
        (([[1], [1, 2]], 1), "length of each"),
        ((range(1, 100_001), 1000), "past the limit"),
    ],
)
def test_bad_plans(args, message):
    with pytest.raises(ps.SpecError, match=message):
        ps.buckets.plan(*args)


def test_the_recorder_stays_bounded_and_never_rounds_down():
    recorder = planning.Recorder()
    for size in range(1, 50_001):
        recorder.add(size, 2)
    counts = recorder.counts()
    assert len(counts) <= planning.MAX_RECORDED and max(counts) == 50_000
    true, recorded = 2 * sum(range(50_001)), sum(size * n for size, n in counts.items())
    assert sum(counts.values()) == 100_000 and true <= recorded < 1.01 * true


def test_pack_loses_nothing():
    rng = np.random.default_rng(0)
    sequences = [rng.integers(0, 99, n).tolist() for n in rng.integers(0, 41, 200)]
    restored = {}
    for tokens, lengths, indices in ps.buckets.pack(
        sequences, [8, 16, 64], pad_id=-1, token_budget=48
    ):
        assert tokens.size <= 48 and tokens.shape[1] in (8, 16, 48) and tokens.dtype == np.int32
        for row, length, index in zip(tokens, lengths, indices, strict=True):
            assert (row[length:] == -1).all() and index not in restored
            restored[index] = row[:length].tolist()
    assert [restored[i] for i in range(200)] == sequences
    assert ps.buckets.pack([]) == []


@pytest.mark.parametrize(
    ("sequence", "options", "message"),
    [
        ([1] * 9, {"buckets": [8]}, "9 tokens, past the last bucket of 8"),
        ([1] * 9, {"token_budget": 8}, "past the token budget"),
        ([2**31], {}, "does not fit"),
        ([1.5], {}, "integers"),
        ("text", {}, "integers"),
    ],
)
def test_pack_never_truncates(sequence, options, message):
    with pytest.raises(ps.ShapeError, match=f"Sequence 1 .*{message}"):
        ps.buckets.pack([[1], sequence], **options)


LOGS = [
    b"3\n17\n4",
    b"\xef\xbb\xbfsize\r\n3\r\n\r\n17\r\n4\r\n",
    "size\tid\n3\ta\n17\tb\n4\tc\n".encode("utf-16"),
    "size\n3\n17\n4".encode("utf-16-le"),
    "3\n17\n4".encode("utf-16-be"),
    "长度\n3\n17\n4".encode("utf-32"),
    "Länge\n3\n17\n4".encode("cp1252"),
    b"# comment\r 3 \r17.0\r4e0\r",
    b'text,Length\n"a, b",3\n"two\nlines",17\n\xe9,"4"\n,\n',
    b"sep=;\nwhen;n\n09:00;3,0\n09:01;17\n09:02;4\n",
    b"2026-01-01,3\n2026-01-02,17\n2026-01-03,4\n",
    b"GET  3\nGET 17\nPUT  4\n",
    b'# made today\ntext,n\n#tag,3\n# a note, with a comma\n"a\n# title",17\nb,4\n',
    b"text,n\na\0b,3\nc,17\nd,4\n",
    b"0,3\n1,17\n2,4\n",
    b"3,\n17,\n4,\n",
    b'{"id": "a", "n": 3}\n\n{"id": "b", "n": 17}\n{"n": 4}\n',
    b"[\n 3,\n 17, 4\n]\n",
    b"[3]\n[17]\n[4]\n",
    b'Weekly report\n""\nsize\n3\n17\n4\n',
    b"Weekly report,,\n,,\nname,n,ms\na,3,1.5\nb,17,2.5\nc,4,0.5\n",
    b"2026 traffic, by hour\nMade on 2026-01-01\n\nwho;tokens\na;3\nb;17\nc;4\n",
    b"sep=;\nWeekly report\nwho;n\na;3\nb;17\nc;4\n",
]


@pytest.mark.parametrize("log", LOGS)
def test_logs_as_people_save_them(log):
    assert sizelog.read(log)[1] == [3, 17, 4]


@pytest.mark.parametrize(
    ("log", "column", "message"),
    [
        (b"size\n3\n\nmany\n", None, "Line 4 has 'many'"),
        (b"3x\n4\n", None, "Line 1 has '3x'"),
        (b"3\n-4\n", None, "Line 2 has '-4'"),
        (b"3\n4.5\n", None, "Line 2"),
        (b"3\n1.000\n", None, "Line 2"),
        (b"3\n1,024\n", None, "Line 2"),
        (b"a,b\n1,2\n3\n", "b", "Line 3 has nothing"),
        (b"a,b\n1,2\n3,4,5\n", "2", "Line 3 has 3 columns"),
        (b'{"n": 1}\n{"n": true}\n', None, "Line 2"),
        (b'{"n": 1}\n\n{"n": \n', None, "Line 3 is not JSON"),
        (b"a,b\n1,2\n", None, "--column"),
        (b'id,words\n1,"1,200"\n2,"3,400"\n', None, "Line 2 has '1,200'"),
        (b"a,b\n1,2\n", "c", "no column 'c'"),
        (b"id,size\n1,3\nTotal,3\n", None, "Line 3 is a total"),
        ("长度\n3\n17\n".encode("utf-16-le"), None, "(?s)NUL bytes.*UTF-8"),
        (gzip.compress(b"3\n17\n", mtime=0), None, "(?s)not text.*unpack"),
        ("3\n17".encode("utf-16")[:-1], None, "Line 2"),
        (b"size\n1\xa0024\n", None, "Line 2"),
        ("a,Länge\n1,2".encode("cp1252"), "Länge", "(?s)no column.*UTF-8"),
        (b"size\n\n", None, "no sizes"),
        (b"Weekly report\nwords\n3\n", None, "if line 1 is a title"),
        (b"Weekly report\na,3\nb,4\n", None, "if line 1 is a title"),
        (b"n\nmany\n3\n", None, "Line 2 has 'many'"),
        (b",n\na,NA\nb,3\n", None, "Line 2 has 'NA'"),
        (b"size\n3\n#N/A\n4\n", None, "Line 3 has '#N/A'"),
        (b"#DIV/0!\n3\n", None, "Line 1 has '#DIV/0!'"),
    ],
)
def test_a_bad_log_names_its_line(log, column, message):
    with pytest.raises(ps.SpecError, match=message):
        sizelog.read(log, column)
