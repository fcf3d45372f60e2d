// What the array does in each cycle of a product: counters and addresses, no data.
//
// The array holds a tile of B, while a second, shadow tile is loaded behind it. A tile takes these
// passes, and the length of each is known before the loop starts:
//   kLoad       B is read into the shadow tile. If it has no exponents yet, it is read into the
//               transposer instead.
//   kTranspose  Only in that case: B leaves the transposer by columns, and is quantised.
//   kGroups     Only in kTransposeA mode: a group of A's rows enters the transposer, and leaves it
//               in the next pass. The first group enters during kTranspose, if there is one.
//   kDrain      The rows of A that are left go through the tile: all of them, or the last group.
// Where the ports allow it, the next tile's kLoad does kDrain's work too, and only the last tile
// has a kDrain. The pass that fills the shadow tile has one more cycle, in which the two tiles
// swap.
//
// In kTransposeA mode a tile spans kTileLines points of the sums cursor, which is walked once for B
// and again for each group.
//
// kPackWeights mode multiplies nothing. It has two tiles for each square of weights: the first
// finds the square's exponent, and the second stores its mantissas.
//
// The cycle model in bapipe_hls/_fpga/units/array.py follows these passes.
#ifndef BAPIPE_ARRAY_CONTROL_HPP
#define BAPIPE_ARRAY_CONTROL_HPP

#include "cursor.hpp"

namespace bapipe {

// The control signals of one cycle.
struct ArrayCycle {
  int step;  // within the pass
  bool ends_pass;
  bool reads_b, reads_a;
  int b_address, b_lanes, a_address, a_lanes;
  bool stores_b;
  int packed_address;
  bool transposes_b;  // columns of B leave the transposer
  bool loads;         // a line goes into the shadow tile
  bool swaps;         // the shadow tile takes over after this cycle
  bool emits;         // a row of results leaves the array
  int slot, out_address, out_lanes, bias_address;
  bool first_tile, last_tile;
};

// How an instruction's operands reach the multipliers.
struct Route {
  bool packs;       // it stores B as packed weights
  bool packed;      // it reads B from packed weights
  bool b_in_state;  // only in a float format
  bool transposes_a, transposes_b;
  bool overlaps;  // the next tile can load while rows go through the present one

  Route(const Instruction& in, bool shares_exponents) {
#pragma HLS inline
    packs = shares_exponents && in[kArrayMode] == kPackWeights;
    packed = shares_exponents && in[space(kB)] == kWeights;
    b_in_state = !shares_exponents && in[space(kB)] == kState;
    transposes_a = in[kArrayMode] == kTransposeA;
    transposes_b = shares_exponents && !packs && !packed && in[kArrayMode] != kTransposeB;
    // Unless the transposer holds them, the rows need the tensors' port and the quantisers.
    const bool b_has_own_path = packs || packed || b_in_state;
    overlaps = (transposes_a || b_has_own_path) && !(b_in_state && in[kInPlace]);
  }
};

// Every decision rests on flags that the cycle before left in registers. No flag depends on an
// address, so the addresses can follow some cycles behind.
template <class Config>
class ArrayControl {
  static constexpr int P = Config::kArrayRows, Q = Config::kArrayColumns;

 public:
  ArrayControl(const Instruction& in, const Route& route)
      : route_(route), columns_(smaller(P, in[limit(kLane)] + 1)), walk_(in), tile_start_(in) {
#pragma HLS inline
    const int load = in[kTileLines] + !route.transposes_b;
    load_steps_ = larger(load, route.overlaps ? in[kGroupRows] : 0) + in[kIdleCycles];
    transpose_steps_ = larger(columns_ + 1, route.transposes_a ? in[kTileLines] : 0);
    // The first tile has no rows to wait for, so it starts part of the way through its count.
    count_ = load_steps_ - load;
    last_step_ = load == 1;
    emitting_at_.fill(0);
  }

  bool done() const { return done_; }

  ArrayCycle next(const Instruction& in) {
#pragma HLS inline
    const bool transposes_a = route_.transposes_a, last_step = last_step_;
    Point tile, row;
    locate(in, transposes_a, tile, row);
    const bool takes_group = transposes_a & (transposing_ | grouping_);
    const ArrayCycle now = describe(in, transposes_a, tile, row, takes_group);
    const bool ends_group = takes_group & last_step, last_point = walk_.sums.at_last();
    // Whether this pass is the last of its tile, and of its sum, and of all.
    const bool closes_tile = transposes_a ? takes_group & walk_.rows.at_last() : fills_tile();
    const bool closes_all = closes_sum_ & walk_.outer.at_last();
    const bool ends_tile = closes_tile & last_step, ends_sum = ends_tile & closes_sum_;

    // In kTransposeA mode, every pass but a tile's last goes back to the tile's first point.
    const bool rewinds = !closes_tile && transposes_a & last_step & !draining_;
    if (first_step_) tile_start_ = walk_.sums;
    if (transposes_a ? has_point_ & !draining_ : now.swaps) walk_.sums.advance(in);
    if (rewinds) walk_.sums = tile_start_;
    if (transposes_a ? ends_group : emitting_) walk_.rows.advance(in);
    if (ends_sum) walk_.outer.advance(in);

    slot_ = now.swaps ? 0 : slot_ + now.emits;
    if (now.swaps) {
      first_tile_ = last_tile_;
      last_tile_ = closes_sum_;
    }
    closes_sum_ = !ends_tile && (closes_sum_ | (last_point & has_point_ & loading_));

    if (last_step) {
      queue_rows(in, tile, row, transposes_a ? ends_group : now.swaps);
      begin_pass(in, closes_tile, closes_all);
    } else {
      take_step(in, last_point);
    }
    return now;
  }

 protected:
  bool fills_tile() const { return route_.transposes_b ? transposing_ : loading_; }

  // Zero if `track` is one of the other two, and all ones if not.
  static constexpr int mask_except(int track, int one, int other) {
    return ((1 << one | 1 << other) >> track & 1) - 1;
  }

  // Where the tile that is being read starts, and where the next row of A lies. Tracks that a
  // cursor never moves in a product are left out, so that synthesis drops their adders.
  void locate(const Instruction& in, bool transposes_a, Point& tile, Point& row) const {
#pragma HLS inline
    BAPIPE_LANES for (int track = 0; track < kTracks; ++track) {
#pragma HLS unroll
      const int outer = walk_.outer[track] & mask_except(track, kDepth, kDepth);
      const int sums = walk_.sums[track] & mask_except(track, kOut, kLane);
      const int rows = walk_.rows[track] & mask_except(track, kB, kLane);
      const int ahead = in[origin(track)] + outer + sums, behind = emitting_at_[track];
      tile[track] = ahead;
      row[track] = (transposes_a ? ahead : behind) + rows;
    }
  }

  // This cycle's signals.
  ArrayCycle describe(const Instruction& in, bool transposes_a, const Point& tile, const Point& row,
                      bool takes_group) const {
#pragma HLS inline
    const int depth = remaining(in, tile, kDepth, P), width = remaining(in, tile, kLane, Q);
    const bool by_columns = in[kArrayMode] == kTransposeB, fills = step_ < in[kTileLines];
    const bool has_line = transposes_a ? has_point_ : step_ < (by_columns ? width : depth);
    ArrayCycle now;
    now.step = registered(step_);
    now.ends_pass = last_step_;
    now.reads_b = loading_ && fills;
    now.b_address = tile[kB] + (transposes_a ? 0 : offset_);
    now.b_lanes = !has_line ? 0 : by_columns ? depth : width;
    now.stores_b = now.reads_b && walk_.sums.at_last();
    now.packed_address = tile[kOut] + offset_;
    now.reads_a = transposes_a ? takes_group && fills : emitting_;
    now.a_address = row[kA];
    const bool has_row = now.reads_a && (has_point_ || !transposes_a) && inside(in, row);
    now.a_lanes = has_row ? remaining(in, row, kDepth, P) : 0;
    now.transposes_b = transposing_ && step_ < columns_;
    now.loads = route_.transposes_b ? now.transposes_b : now.reads_b && !route_.packs;
    now.swaps = now.ends_pass & fills_tile();
    now.emits = emitting_ && (!transposes_a || step_ < rows_);
    now.slot = slot_;
    now.out_address = transposes_a ? emitting_at_[kOut] + offset_ : row[kOut];
    now.out_lanes = remaining(in, emitting_at_, kLane, Q);
    now.bias_address = in[origin(kC)] + emitting_at_[kLane];
    now.first_tile = first_tile_;
    now.last_tile = last_tile_;
    return now;
  }

  // Notes which rows, if any, will go through the tile in the next pass.
  void queue_rows(const Instruction& in, const Point& tile, const Point& row, bool any) {
#pragma HLS inline
    emitting_ = any && !route_.packs;
    rows_ = remaining(in, row, kDepth, P);
    BAPIPE_LANES for (int track = 0; track < kTracks; ++track) {
#pragma HLS unroll
      const int of_group = row[track], of_tile = tile[track];
      emitting_at_[track] = route_.transposes_a ? of_group : of_tile;
    }
  }

  void begin_pass(const Instruction& in, bool closes_tile, bool closes_all) {
#pragma HLS inline
    const bool overlaps = route_.overlaps & !closes_all,
               transposes = loading_ & route_.transposes_b;
    const bool one_load = load_steps_ == 1, one_row = in[kGroupRows] == 1;
    done_ = draining_ & finished_;
    if (closes_tile) {
      finished_ = closes_all;
      last_step_ = overlaps ? one_load : one_row;
      grouping_ = false;
      loading_ = overlaps;
      draining_ = !overlaps;
    } else {
      last_step_ = draining_ ? one_load : !transposes && one_row;
      grouping_ = !draining_ && !transposes;
      loading_ = draining_;
      draining_ = false;
    }
    transposing_ = transposes;
    first_step_ = loading_;
    step_ = count_ = offset_ = 0;
    has_point_ = true;
  }

  void take_step(const Instruction& in, bool last_point) {
#pragma HLS inline
    const bool ends_load = count_ == load_steps_ - 2,
               ends_transpose = step_ == transpose_steps_ - 2;
    const bool ends_rows = step_ == in[kGroupRows] - 2;
    last_step_ = loading_ ? ends_load : transposing_ ? ends_transpose : ends_rows;
    first_step_ = false;
    has_point_ &= !last_point && step_ != in[kTileLines] - 1;
    emitting_ &= step_ != in[kGroupRows] - 1;
    ++step_;
    ++count_;
    offset_ += in[kPitch];
  }

  const Route route_;
  const int columns_;  // of B, in one square of the transposer
  int load_steps_, transpose_steps_;
  bool loading_ = true, transposing_ = false, grouping_ = false, draining_ = false;  // the pass
  int step_ = 0, count_, offset_ = 0;
  bool last_step_, first_step_ = true, finished_ = false, done_ = false;

  // The tile that is being read.
  Walk<Config> walk_;
  Cursor<Config, kSums> tile_start_;
  bool has_point_ = true;    // this step has a point of the sum: the last tile may be short
  bool closes_sum_ = false;  // it has the sum's last point

  // The rows that are going through the present tile.
  Point emitting_at_;
  int rows_ = 0, slot_ = 0;
  bool emitting_ = false, first_tile_ = true, last_tile_ = true;
};

}  // namespace bapipe
#endif
