import pytest

from support.kernels import assert_reported, planted, violations_in

PROCESSES = """
void nothing() {}
int answer() { return 42; }
void inlined() {
#pragma HLS inline
}
void take(int value) {}
struct Pair { int a, b; };
void give_pair(Pair& pair) { pair = Pair{1, 2}; }
void take_pair(Pair pair) {}
struct Zeroed { int a; Zeroed() : a(0) {} };
Beat* second(Beat* words) { return words + 1; }
void store(Beat& word) { word.lane[0] = 1.0f; }
void fill(Beat* words) { Beat* next = second(words); store(*next); }
void walk(Beat* words) {
  Beat own[2], *at = own;
  for (int i = 0; i < 2; ++i) { at->lane[0] = 0.0f; at = words; }
}
void look(const Beat* words) { const Beat& word = words[0]; float x = word.lane[0]; }
void bump(Beat* words) { words[0].lane[0] += 1.0f; }
void ignore(const Beat* words) {}
template <bool Built> void maybe_fill(Beat* words, int n) { if (Built && n) fill(words); }
struct Ends { const Beat (&from)[2]; Beat* to; };
inline void move(const Ends& ends) {
#pragma HLS inline
  ends.to[0] = ends.from[0];
}
void relay(const Beat (&from)[2], Beat* to) { move({from, to}); }
struct View {
  Beat& word;
  View(Beat* words) : word(*words) {
#pragma HLS inline
  }
};
void fill_view(Beat* words) { View(words).word = Beat(); }
void push(Link& link) { link.write(Beat()); }
void pop(Link& link) { link.read(); }
void loop_back(Link& link) { link.write(link.read()); }
void count() { static int calls; ++calls; }
int everyones;
void count_globally() { ++everyones; }
void give(int& value) { value = 1; }
"""


def with_region(code):
    return planted(helpers=PROCESSES, region=code)


@pytest.mark.parametrize(
    "code",
    [
        "nothing(); take(n); take(step); take(3); count();",
        "Beat a[2], b[2]; fill(a); look(a); ignore(a); walk(b); look(b);",
        "maybe_fill<false>(out, n);",
        "Beat a[2], b[2]; fill_view(a); relay(a, b); look(b);",
        "Beat scratch[2]; bump(scratch);",
        "static Link l; push(l); pop(l);",
        "int value; give(value); take(value); take(value);",
        "constexpr int kSize = 2; Pair pair; give_pair(pair); take_pair(pair);",
    ],
)
def test_a_sound_region(code):
    assert violations_in(with_region(code)) == []


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("if (n) nothing();", "none of them conditional"),
        ("n ? nothing() : take(1);", "none of them conditional"),
        ("for (int i = 0; i < 2; ++i) nothing();", "only declarations and calls"),
        ("n = 0;", "only declarations and calls"),
        ("results.write(Beat());", "only declarations and calls"),
        ("break;", "only declarations and calls"),
        ("answer();", "answer must return void"),
        ("inlined();", "inlined must not be inlined"),
        ("take(n + step);", "take must get value as a plain variable"),
        ("take(kTable[step]);", "plain variable"),
        ("int next = step + 1;", "next must not be initialised"),
        ("Beat zeros[2] = {};", "zeros must not be initialised"),
        ("Zeroed z;", "z must not be initialised"),
        ("static Beat kept[2];", "inside the process that owns it"),
    ],
)
def test_a_region_that_is_not_canonical(code, message):
    assert_reported(with_region(code), "dataflow", message, on=code)


@pytest.mark.parametrize(
    "head",
    [
        "for (int step = 1; step < steps; ++step)",
        "for (int step = 0; step < steps; step += 2)",
        "for (int step = 0; step < steps + n; ++step)",
        "for (int step = 0; step != steps; ++step)",
        "int step; while (steps)",
    ],
)
def test_a_dataflow_loop_that_is_not_canonical(head):
    text = planted(("for (int step = 0; step < steps; ++step)", head))
    assert_reported(text, "dataflow", "must count from 0 by 1", on=head)


def test_a_dataflow_loop_is_alone_in_its_function():
    assert_reported(planted(run="out[0] = in[0];"), "dataflow", "no other code", on="= in[0]")


def test_a_whole_function_as_a_region():
    region = "void region(int n) {\n#pragma HLS dataflow\nif (n) nothing();\n}"
    text = planted(helpers=PROCESSES + region, top="region(n);")
    assert_reported(text, "dataflow", "conditional", on="if (n)")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("Beat c[2]; fill(c); walk(c); look(c);", "one producer, and is written by fill and walk"),
        ("Beat c[2]; look(c);", "written by no process"),
        ("Beat c[2]; fill(c); look(c); look(c);", "one consumer, and is read by look and look"),
        ("Beat c[2]; fill(c);", "read by no process"),
        ("Beat c[2]; bump(c); look(c);", "read by bump and look"),
        ("Beat c[2]; look(c); fill(c);", "feeds back from fill to look"),
        ("Link l; push(l); push(l); pop(l);", "one producer"),
        ("Link l; push(l); pop(l); pop(l);", "one consumer"),
        ("Link l; loop_back(l);", "at both ends"),
        ("push(link);", "link is written by writer and also used by push"),
        ("look(out);", "out is written by writer and also used by look"),
        ("maybe_fill<true>(out, n);", "also used by maybe_fill"),
        ("Beat a[2]; fill(a); relay(a, out);", "also used by relay"),
        ("fill_view(out);", "also used by fill_view"),
        ("look(in);", "in is read by reader and look"),
        ("count(); count();", "calls is written by count and also used by count"),
        ("count_globally();", "everyones is static, so it belongs inside count_globally"),
    ],
)
def test_processes_that_share(code, message):
    assert_reported(with_region(code), "channel", message, on=code)


def test_a_static_that_is_handed_down_to_a_process():
    text = planted(
        ("int steps, int n,", "Beat* kept, int steps, int n,"),
        ("out, n + i", "out, memory, n + i"),
        ("  for (int i = 0; i < n; ++i) run", "static Beat memory[2]; run"),
        ("n + i", "n"),
        helpers=PROCESSES,
        region="bump(kept);",
    )
    assert_reported(text, "channel", "memory is static", on="bump(kept)")


def test_two_processes_on_one_bundle():
    apart = ("? in[i] : fetch[i]", "? in[i] : in[0]")
    text = planted(apart, helpers=PROCESSES, region="look(fetch);")
    assert_reported(text, "bundle", "gmem_in is read by reader and look", on="look(fetch)")
    assert violations_in(text.replace("fetch bundle=gmem_in", "fetch bundle=gmem_2")) == []

    text = planted(
        apart, ("const Beat* fetch", "Beat* fetch"), helpers=PROCESSES, region="fill(fetch);"
    )
    assert violations_in(text) == []  # a bundle reads and writes on separate channels
    text = text.replace("gmem_in offset=slave depth=16 latency=64", "gmem_out offset=slave depth=1")
    assert_reported(text, "bundle", "gmem_out is written by writer and fill", on="fill(fetch)")
