"""Control flow, sequences, strings and selections, beyond what ONNX's own cases cover."""

import re

import numpy as np
import pytest

import tercel
from tests.support.text_models import agree, context_report, ints, normal, open_model, parse


def words(*values):
    return np.array(values, object)


def test_a_loop_stops_on_its_condition_and_grows_its_state():
    model = parse("""g (float[n] x, int64 most, float limit) => (float[m] y, float[t] totals) {
        go = Constant<value = bool {1}>()
        y, totals = Loop(most, go, x) <body = b (int64 i, bool c, float[k] s) => (bool d, float[l] t, float total) {
            t = Concat<axis = 0>(s, x)
            total = ReduceSum<keepdims = 0>(t)
            d = Less(total, limit)
        }>
    }""")
    feeds = [
        {"x": np.ones(n, np.float32), "most": np.array(most), "limit": np.array(limit, np.float32)}
        for n, most, limit in [(2, 100, 61), (3, 4, 1000), (1, 9, 0), (2, 0, 5)]
    ]
    assert context_report(agree(model, *feeds), "counters")["compilations"] <= 4


def test_carried_values_may_swap_places():
    model = parse("""g (float[2] a, float[2] b, int64 n) => (float[2] y, float[2] z) {
        y, z = Loop(n, "", a, b) <body = f (int64 i, bool c, float[2] p, float[2] q) =>
                                           (bool d, float[2] r, float[2] s) {
            d = Identity(c)
            r = Identity(q)
            s = Add(p, q)
        }>
    }""")
    agree(model, *({"a": normal(2), "b": normal(1, 2)[0], "n": np.array(n)} for n in (7, 0, 1, 2)))


def test_nested_loops_see_the_outer_counter():
    model = parse("""g (float[n, n] x, int64 count) => (float[a, b] y) {
        y = Loop(count, "") <body = outer (int64 i, bool c) => (bool d, float[b] row) {
            d = Identity(c)
            line = Gather(x, i)
            row = Loop(count, "") <body = inner (int64 j, bool e) => (bool f, float item) {
                f = Identity(e)
                item = Gather(line, j)
            }>
        }>
    }""")
    agree(model, *({"x": normal(n, n), "count": np.array(n)} for n in (3, 5)))


@pytest.mark.parametrize(("axis", "backwards"), [(0, 0), (1, 1), (-1, 0), (0, 1)])
def test_scan_axes_and_directions(axis, backwards):
    model = parse(f"""g (float[3] start, float[3, 3] x) => (float[3] last, float[3, 3] all) {{
        last, all = Scan(start, x) <
            num_scan_inputs = 1, scan_input_axes = [{axis}], scan_input_directions = [{backwards}],
            scan_output_axes = [{axis}], scan_output_directions = [{1 - backwards}],
            body = b (float[3] s, float[3] e) => (float[3] t, float[3] u) {{ t = Sub(e, s)  u = Mul(t, e) }}>
    }}""")
    agree(model, {"start": normal(3), "x": normal(3, 3)})


def test_a_batched_scan_pads_short_entries():
    graph = """g (int64[2] lengths, float[2, 4] start, float[2, 3, 4] x) => (float[2, 4] last, float[2, 3, 4] all) {
        last, all = Scan(lengths, start, x) <num_scan_inputs = 1,
            body = b (float[4] s, float[4] e) => (float[4] t, float[4] u) { t = Add(e, s)  u = Neg(t) }>
    }"""
    start, x = normal(2, 4), normal(2, 3, 4)
    last, negated = open_model(parse(graph, 8)).run(None, {"lengths": ints(2, 3), "start": start, "x": x})
    sums = start[:, None] + x.cumsum(1)
    np.testing.assert_allclose(last, [sums[0, 1], sums[1, 2]], atol=1e-6)
    sums[0, 2] = 0
    np.testing.assert_allclose(negated, -sums, atol=1e-6)


def test_a_sequence_keeps_what_each_pass_put_in_it():
    model = parse("""g (float[2, 3] x, int64 n) => (float[2, m] y, seq(float[2, 3]) all) {
        none = SequenceEmpty()
        last, all = Loop(n, "", x, none) <body = b (int64 i, bool c, float[2, 3] s, seq(float[2, 3]) q) =>
                                                   (bool d, float[2, 3] t, seq(float[2, 3]) r) {
            d = Identity(c)
            t = Add(s, x)
            r = SequenceInsert(q, t)
        }>
        y = ConcatFromSequence<axis = 1>(all)
    }""")
    session, x = open_model(model), normal(2, 3)
    for n in (6, 2):
        joined, items = session.run(None, {"x": x, "n": np.array(n)})
        np.testing.assert_allclose(items, [x * (i + 2) for i in range(n)], rtol=1e-6)
        np.testing.assert_array_equal(joined, np.concatenate(items, 1))
    assert "SequenceInsert" in [step["op"] for step in context_report(session, "plan")["host_steps"]]


def test_an_optional_input_may_come_and_go():
    model = parse("""g (optional(float[2]) bias, float[2] x) => (float[2] y) {
        has = OptionalHasElement(bias)
        y = If(has) <then_branch = t () => (float[2] a) { b = OptionalGetElement(bias)  a = Add(x, b) },
                     else_branch = e () => (float[2] c) { c = Neg(x) }>
    }""")
    agree(model, {"x": normal(2)}, {"x": normal(2), "bias": normal(2)}, {"x": normal(2)})


def test_suppression_feeds_later_nodes_without_a_variant_for_each_count():
    graph = """g (float[2, n, 4] boxes, float[2, 3, n] scores) => (int64[k, 3] chosen, float[2, k, 4] picked) {
        chosen = NonMaxSuppression(boxes, scores, most, overlap, least)
        which = Gather<axis = 1>(chosen, column)
        picked = Gather<axis = 1>(boxes, which)
    }"""
    model = parse(graph, most=ints(20), overlap=np.float32([0.3]), least=np.float32([0.1]), column=np.int64(2))
    feeds = [{"boxes": normal(2, n, 4), "scores": normal(2, 3, n)} for n in (50, 9, 200, 31, 77)]
    assert context_report(agree(model, *feeds), "counters")["compilations"] <= 2


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_unique_slices(axis):
    model = parse(f"""g (int64[a, b, c] x) => (int64[d, e, f] y, int64[k] first, int64[n] inverse, int64[k] counts) {{
        y, first, inverse, counts = Unique<axis = {axis}>(x)
    }}""")
    x = np.moveaxis(np.random.default_rng(axis).integers(0, 2, (40, 2, 2)), 0, axis)
    for actual, expected in zip(
        open_model(model).run(None, {"x": x}), np.unique(x, True, True, True, axis), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


def test_strings_move_like_numbers():
    graph = """g (string[n] x, int64[k] at) => (string[a, b] y, bool[k] same, int64[1] size, string[n] again) {
        both = Concat<axis = 0>(x, names, x)
        taken = Gather(both, at)
        same = Equal(taken, first)
        chosen = Where(same, other, taken)
        column = Reshape(chosen, shape)
        y = Transpose(column)
        size = Shape(both)
        again = Identity(x)
    }"""
    model = parse(graph, names=words("", "é"), first=words("a"), other=words("was a"), shape=ints(-1, 1))
    agree(model, {"x": words("a", "b"), "at": ints(0, 2, 3, -1)}, {"x": words("c", "a", "a"), "at": ints(1, 0)})


def test_casts_between_strings_and_numbers():
    model = parse("""g (float[n] x, string[m] s) => (string[n] text, float[n] back, int64[m] whole) {
        text = Cast<to = 8>(x)
        back = Cast<to = 1>(text)
        whole = Cast<to = 7>(s)
    }""")
    session, x = open_model(model), np.float32([0.1, -2, 1 / 3, np.inf, np.nan])
    text, back, whole = session.run(None, {"x": x, "s": words("-9007199254740993", "100.5", "1e3")})
    assert list(text) == ["0.1", "-2", "0.33333334", "INF", "NaN"]
    np.testing.assert_array_equal(back, x)
    assert list(whole) == [-9007199254740993, 100, 1000]
    with pytest.raises(tercel.InvalidArgument, match="'12 apples' is not a number"):
        session.run(None, {"x": x, "s": words("12 apples")})


@pytest.mark.parametrize(("action", "change"), [("LOWER", str.lower), ("UPPER", str.upper)])
def test_the_case_of_letters_beyond_ascii(action, change):
    model = parse(f"""g (string[n] x) => (string[m] y) {{
        y = StringNormalizer<case_change_action = "{action}", stopwords = ["été"]>(x)
    }}""")
    kept = ["Élan ÿŸ", "Łódź", "Привет Ёж", "Ώμέγα", "日本 1÷2"]
    assert list(open_model(model).run(None, {"x": words("ÉTÉ", *kept)})[0]) == [change(word) for word in kept]


@pytest.mark.parametrize("action", ["LOWER", "UPPER"])
def test_every_letter_changes_case_one_for_one(action):
    def changed(letter):
        forms = [letter.lower()[0]] if action == "LOWER" else [letter.upper(), letter.title(), letter]
        return next(form for form in forms if len(form) == 1)

    model = parse(f'g (string[1] x) => (string[1] y) {{ y = StringNormalizer<case_change_action = "{action}">(x) }}')
    unicode_16 = {0x19B, 0x264, 0x1C89, 0x1C8A, *range(0xA7CB, 0xA7DD), *range(0x10D50, 0x10D86)}
    text = "".join(chr(code) for code in range(1, 0x1F000) if not 0xD800 <= code < 0xE000 and code not in unicode_16)
    result = open_model(model).run(None, {"x": words(text)})[0][0]
    assert [hex(ord(letter)) for letter, got in zip(text, result, strict=True) if got != changed(letter)] == []


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_weighted_n_grams_of_strings(mode):
    model = parse(f"""g (string[b, n] x) => (float[b, 4] y) {{
        y = TfIdfVectorizer<mode = "{mode}", min_gram_length = 1, max_gram_length = 3, max_skip_count = 1,
            pool_strings = ["a", "b", "a", "b", "a", "b", "a"], ngram_counts = [0, 2, 4], ngram_indexes = [0, 1, 2, 3],
            weights = [0.5, 2.0, 3.0, 4.0]>(x)
    }}""")
    agree(model, {"x": words(list("abacaab"), list("ccbcbca"))})


def matcher(pattern):
    model = parse('g (string[n] x) => (bool[n] y) { y = RegexFullMatch<pattern = "">(x) }')
    model.graph.node[0].attribute[0].s = pattern.encode()
    return open_model(model)


@pytest.mark.parametrize(
    "pattern",
    ["", "a*", "(a|b)+", "a|ab|", "(?:ab){2,3}", "a{2}b{1,}?", "(a*)*b", "(|a)+", "[^a]*", "[]a-]+", r"[\d\s]+|\W",
     r"\w+\b.*", r"a\Bb", "^a.b$", r"\x61?é+", "(?P<x>a?){3}1", "a{b", r"[^\D]\.?", "(a{0,2}b?){0,2}"],
)  # fmt: skip
def test_patterns_match_as_in_python(pattern):
    rng = np.random.default_rng(1)
    texts = ["a{b", "a\nb", "ababab", *("".join(rng.choice(list("aaabb1 .é-]"), n % 6)) for n in range(600))]
    expected = [re.fullmatch(pattern, text, re.ASCII) is not None for text in texts]
    assert list(matcher(pattern).run(None, {"x": words(*texts)})[0]) == expected
    assert any(expected)


def test_matching_does_not_backtrack():
    assert not matcher("(a+)+b").run(None, {"x": words("a" * 10000)})[0][0]


@pytest.mark.parametrize("pattern", ["(a", "a)", "[a", "*a", "a{3,2}", "[b-a]", "(?i)a", r"\pL", "(a{999}){999}", "\\"])
def test_a_bad_pattern_is_named(pattern):
    with pytest.raises(tercel.Error, match=re.escape(f"the pattern '{pattern}'")):
        matcher(pattern).run(None, {"x": words("a")})


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("s = SequenceConstruct(x)  y = SequenceAt(s, n)", r"\(SequenceAt\): position 4 is out of range"),
        ("s = SequenceConstruct(x, n)  y = SequenceAt(s, n)", r"item 1 of a sequence of float32 is int64\[\]"),
        ("s = SequenceConstruct(x)  y = Relu(s)", r"\(Relu\): input 0 is a sequence of float32"),
        ("s = SequenceEmpty()  y = ConcatFromSequence<axis = 0>(s)", "the sequence is empty"),
        ("s = SplitToSequence(x, lengths)  y = SequenceAt(s, n)", "the lengths must add up to 3"),
        ("y = NonMaxSuppression(x, x)", r"boxes must be \[batch,n,4\]"),
        ('y = Loop(n, "", x) <body = b (int64 i) => (int64 j) { j = Neg(i) }>', "body must have 3 inputs"),
    ],
)
def test_a_fault_names_its_cause(nodes, message):
    model = parse(f"g (float[3] x, int64 n) => (float[3] y) {{ {nodes} }}", lengths=ints(2, 2))
    with pytest.raises(tercel.Error, match=message):
        open_model(model).run(None, {"x": normal(3), "n": np.array(4)})


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("side", [1, 2])
def test_resizing_a_pooled_map_needs_no_variant_for_each_size(side, mode):
    model = parse(f"""g (float[1, 3, {side}, {side}] x, float[1, 3, h, w] like) => (float[1, 3, h, w] y) {{
        sizes = Shape(like)
        y = Resize<mode = "{mode}">(x, "", "", sizes)
    }}""")
    feeds = [{"x": normal(1, 3, side, side), "like": normal(1, 3, n, n + 4)} for n in (4, 8, 16, 32)]
    assert context_report(agree(model, *feeds), "counters")["compilations"] == 1
