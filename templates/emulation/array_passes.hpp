// The array's cycles in the order that suits a processor, for the fast emulation at -O3.
//
// In one pass of the control, lines are read, columns of B leave the transposer, and rows go
// through the tile. None of the three uses what another makes before the next pass. So each gets a
// loop of its own over the pass's steps, from which the compiler drops the other two. The control,
// the feed, the grid and the drain are the hardware's.
#ifndef BAPIPE_ARRAY_PASSES_HPP
#define BAPIPE_ARRAY_PASSES_HPP

#include "../engine/array.hpp"

namespace bapipe {

// Each function calls `visit` for the steps that have its work, with no other work in the signals.
template <class Config>
class PassControl : public ArrayControl<Config> {
 public:
  using ArrayControl<Config>::ArrayControl;

  bool loads() const { return this->loading_; }
  bool transposes() const { return this->transposing_; }
  bool takes_group() const {
    return this->route_.transposes_a && (this->transposing_ || this->grouping_);
  }
  bool emits() const { return this->emitting_; }

  template <bool OfB, class Visit>
  void each_line(const Instruction& in, bool transposes_a, Visit visit) {
    auto& sums = this->walk_.sums;
    if (OfB) this->tile_start_ = sums;
    for (int step = 0; step < in[kTileLines]; ++step) {
      ArrayCycle now = at_step(in, transposes_a, step);
      now.reads_b = OfB, now.reads_a = !OfB;
      now.transposes_b = now.emits = false;
      visit(now);
      const bool last_point = sums.at_last();
      this->closes_sum_ |= OfB && last_point && this->has_point_;
      if (!transposes_a || !this->has_point_) continue;
      sums.advance(in);
      this->has_point_ = !last_point;
    }
  }

  template <class Visit>
  void each_column(const Instruction& in, Visit visit) {
    for (int step = 0; step < this->columns_; ++step) {
      ArrayCycle now = at_step(in, false, step);
      now.transposes_b = now.loads = true;
      now.reads_b = now.reads_a = now.stores_b = now.emits = false;
      visit(now);
    }
  }

  // The rows that go through the tile. Only their addresses and edges differ from the first row's.
  template <bool TransposesA, class Visit>
  void each_row(const Instruction& in, Visit visit) {
    ArrayCycle now = at_step(in, TransposesA, 0);
    now.emits = true, now.reads_a = !TransposesA;
    now.reads_b = now.stores_b = now.transposes_b = now.loads = false;
    const int steps = TransposesA ? this->rows_ : in[kGroupRows];
    const int depth = remaining(in, this->emitting_at_, kDepth, Config::kArrayRows);
    Cursor<Config, kRows> rows(in);
    Point first, row;
    first = this->emitting_at_;
    for (; now.step < steps; ++now.step, ++now.slot) {
      if (TransposesA) {
        now.out_address = first[kOut] + now.step * in[kPitch];
      } else {
        BAPIPE_LANES for (int i = 0; i < kTracks; ++i) row[i] = first[i] + rows[i];
        rows.advance(in);
        now.a_address = row[kA], now.out_address = row[kOut];
        now.a_lanes = inside(in, row) ? depth : 0;
      }
      visit(now);
    }
    this->slot_ = now.slot;
  }

  // What is left of the pass's last cycle: it may swap the tiles.
  ArrayCycle end_pass(const Instruction& in) {
    this->last_step_ = true;
    this->first_step_ = this->emitting_ = this->has_point_ = false;
    ArrayCycle now = this->next(in);
    now.reads_b = now.reads_a = now.stores_b = now.transposes_b = now.loads = now.emits = false;
    return now;
  }

 private:
  ArrayCycle at_step(const Instruction& in, bool transposes_a, int step) {
    this->step_ = step, this->offset_ = step * in[kPitch];
    Point tile, row;
    this->locate(in, transposes_a, tile, row);
    ArrayCycle now = this->describe(in, transposes_a, tile, row, true);
    now.ends_pass = now.swaps = false;
    return now;
  }
};

template <class Config, class Memory, class State, class Weights, class Partials>
class Passes {
  static constexpr int L = Config::kLanes, P = Config::kArrayRows, Q = Config::kArrayColumns;
  using Control = PassControl<Config>;
  using Line = typename GridOf<Config>::Line;
  using Stored = Row<float, Feed<Config>::kLine>;

 public:
  Passes(const Instruction& in, const Memory& memory, State& state, Weights& weights,
         Partials& partials)
      : route_(in, Config::Format::kSharesExponents),
        memory_(memory),
        state_(state),
        weights_(weights),
        partials_(partials) {}

  bool run(const Instruction& in) {
    Control control(in, route_);
    while (!control.done()) {
      if (control.loads() && route_.transposes_b) turn_lines<true>(in, control);
      if (control.loads() && !route_.transposes_b) load_lines(in, control);
      if (control.takes_group()) turn_lines<false>(in, control);
      if (control.transposes()) load_columns(in, control);
      if (control.emits() && route_.transposes_a) feed_rows<true>(in, control);
      if (control.emits() && !route_.transposes_a) feed_rows<false>(in, control);
      feed_and_load(in, route_, control.end_pass(in));
    }
    return feed_.met_non_finite() || non_finite_.any();
  }

 private:
  void feed_and_load(const Instruction& in, const Route& route, const ArrayCycle& now) {
    Stored stored;
    Line a, b;
    feed_.run(in, route, now, memory_, state_, weights_, squares_, stored, a, b);
    if (!now.swaps && !now.loads) return;
    GridOf<Config>().run(
        {0, 0, now.swaps, now.loads, loading_of(in, route), now.step, in[kTileLines]}, a, b);
  }

  // The route of B's lines if they go through the transposer, with what that implies.
  Route through_transposer() const {
    Route route = route_;
    route.packs = route.packed = route.b_in_state = false;
    route.transposes_a = route.transposes_b = true;
    return route;
  }

  template <bool OfB>
  BAPIPE_UNIT void turn_lines(const Instruction& __restrict in, Control& __restrict control) {
    control.template each_line<OfB>(in, !OfB || route_.transposes_a, [&](ArrayCycle& now) {
      now.loads = false;
      feed_and_load(in, through_transposer(), now);
    });
  }

  BAPIPE_UNIT void load_columns(const Instruction& __restrict in, Control& __restrict control) {
    if (!Config::Format::kSharesExponents) return;
    control.each_column(in, [&](ArrayCycle& now) { feed_and_load(in, through_transposer(), now); });
  }

  BAPIPE_UNIT void load_lines(const Instruction& __restrict in, Control& __restrict control) {
    Route route = route_;
    route.transposes_b = false;
    control.template each_line<true>(in, route.transposes_a,
                                     [&](ArrayCycle& now) { feed_and_load(in, route, now); });
  }

  // The feed works some rows ahead, as it does in the pipeline. A processor then has many short
  // chains of operations to overlap, and not a few long ones.
  struct Fed {
    Line a;
    Stored stored;
    int slot, out_address;
  };
  static constexpr int kCacheBytes = 32768;
  static constexpr int kAhead = larger(1, smaller(16, kCacheBytes / sizeof(GridOf<Config>)));

  template <bool TransposesA>
  BAPIPE_UNIT void feed_rows(const Instruction& __restrict in, Control& __restrict control) {
    Route route = route_;
    route.packs = false, route.transposes_a = TransposesA;
    Fed rows[kAhead];
    int count = 0, deepest = 0;
    ArrayCycle last = {};
    control.template each_row<TransposesA>(in, [&](ArrayCycle& now) {
      // A row in a window's padding adds zeros to the partial sums, none of which is minus zero.
      const int depth = feed_.depth(route, now);
      if (depth <= 0 && !now.first_tile && !now.last_tile && !in[kInPlace]) return;
      Fed& row = rows[count++];
      Line b;
      feed_.run(in, route, now, memory_, state_, weights_, squares_, row.stored, row.a, b);
      deepest = larger(deepest, depth);
      row.slot = now.slot, row.out_address = now.out_address;
      last.out_lanes = now.out_lanes, last.bias_address = now.bias_address;
      last.first_tile = now.first_tile, last.last_tile = now.last_tile;
      if (count == kAhead) drain_rows(in, last, deepest, rows, count), count = 0;
    });
    drain_rows(in, last, deepest, rows, count);
  }

  // A narrow layer uses only a corner of the grid, so the smallest corners have their own loops.
  void drain_rows(const Instruction& in, const ArrayCycle& now, int depth, const Fed* rows,
                  int count) {
    constexpr int kTwo = smaller(2 * L, Q);
    if (now.out_lanes > 2 * L) return drain_part<P, Q>(in, now, depth, rows, count);
    if (now.out_lanes > L && depth > L) return drain_part<P, kTwo>(in, now, depth, rows, count);
    if (now.out_lanes > L) return drain_part<L, kTwo>(in, now, depth, rows, count);
    if (depth > L) return drain_part<P, L>(in, now, depth, rows, count);
    drain_part<L, L>(in, now, depth, rows, count);
  }

  template <int Rows, int Columns>
  BAPIPE_UNIT void drain_part(const Instruction& __restrict in, ArrayCycle now, int depth,
                              const Fed* __restrict rows, int count) {
    now.emits = true, now.out_lanes = larger(1, smaller(now.out_lanes, Columns));
    depth = larger(1, smaller(depth, Rows));
    GridOf<Config> grids[kAhead];
    for (int i = 0; i < count; ++i) {
      grids[i].run({depth, now.out_lanes, false, false, kRow, 0, 0}, rows[i].a, rows[i].a);
    }
    for (int i = 0; i < count; ++i) {
      const Fed& row = rows[i];
      now.slot = row.slot, now.out_address = row.out_address;
      drain<Config>(in, now, grids[i], row.a, depth, row.stored, memory_, state_, partials_,
                    non_finite_);
    }
  }

  const Route route_;
  const Memory memory_;
  State& state_;
  Weights& weights_;
  Partials& partials_;
  Feed<Config> feed_;
  NonFinite<L> non_finite_;
  uint32_t squares_[2 * P][Feed<Config>::kTransposed];
};

// As run_array.
template <class Config, class Tensors, class State, class Weights, class Partials, class Fetched,
          class Spilled>
BAPIPE_UNIT bool run_passes(const Instruction& in, Tensors& tensors, State& state, Weights& weights,
                            Partials& partials, const Fetched& fetched, Spilled& spilled) {
  auto memory = with_bands<Config, Config::kUsesDram>(in, tensors, fetched, spilled);
  using Own = Passes<Config, decltype(memory), State, Weights, Partials>;
  return Own(in, memory, state, weights, partials).run(in);
}

}  // namespace bapipe
#endif
