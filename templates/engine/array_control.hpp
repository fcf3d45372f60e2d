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
  bool swaps;         // the shadow tile takes over after this cycle
  bool emits;         // a row of results leaves the array
  int slot, out_address, out_lanes;
  bool first_tile, last_tile;
};

// How an instruction's operands reach the multipliers.
struct Route {
  bool packs;   // it stores B as packed weights
  bool packed;  // it reads B from packed weights
  bool b_in_state;
  bool transposes_a, transposes_b;
  bool overlaps;  // the next tile can load while rows go through the present one

  Route(const Instruction& in, bool shares_exponents) {
#pragma HLS inline
    packs = shares_exponents && in[kArrayMode] == kPackWeights;
    packed = shares_exponents && in[space(kB)] == kWeights;
    b_in_state = in[space(kB)] == kState;
    transposes_a = in[kArrayMode] == kTransposeA;
    transposes_b = shares_exponents && !packs && !packed && in[kArrayMode] != kTransposeB;
    // Unless the transposer holds them, the rows need the tensors' port and the quantisers.
    const bool b_has_own_path = packs || packed || (b_in_state && !shares_exponents);
    overlaps = (transposes_a || b_has_own_path) && !(b_in_state && in[kInPlace]);
  }
};

template <int P, int Q>
class ArrayControl {
 public:
  ArrayControl(const Instruction& in, const Route& route)
      : route_(route), columns_(smaller(P, in[limit(kLane)] + 1)), walk_(in), tile_start_(in) {
#pragma HLS inline
    const int load = in[kTileLines] + !route.transposes_b;
    load_steps_ = larger(load, route.overlaps ? in[kGroupRows] : 0) + in[kIdleCycles];
    transpose_steps_ = larger(columns_ + 1, route.transposes_a ? in[kTileLines] : 0);
    steps_left_ = load;
    last_step_ = load == 1;
    emitting_at_.fill(0);
  }

  bool done() const { return done_; }

  // Every decision here rests on flags that the cycle before left in registers.
  ArrayCycle next(const Instruction& in) {
#pragma HLS inline
    Point tile, row;
    locate(in, tile, row);
    const bool takes_group = route_.transposes_a && (pass_ == kTranspose || pass_ == kGroups);
    const ArrayCycle now = describe(in, tile, row, takes_group);
    const bool ends_group = takes_group && last_step_, last_point = walk_.sums.at_last();
    const bool ends_tile = route_.transposes_a ? ends_group && walk_.rows.at_last() : now.swaps;

    if (first_step_) tile_start_ = walk_.sums;
    if (route_.transposes_a && last_step_ && pass_ != kDrain && !ends_tile) {
      walk_.sums = tile_start_;
    } else if (route_.transposes_a ? has_point_ && pass_ != kDrain : ends_tile) {
      walk_.sums.advance(in);
    }
    if (route_.transposes_a ? ends_group : emitting_) walk_.rows.advance(in);
    if (ends_tile && closes_sum_) finished_ = walk_.outer.advance(in);

    slot_ = now.swaps ? 0 : slot_ + emitting_;
    if (now.swaps) {
      first_tile_ = last_tile_;
      last_tile_ = closes_sum_;
    }
    closes_sum_ = !ends_tile && (closes_sum_ || (last_point && has_point_ && pass_ == kLoad));

    if (last_step_) {
      queue_rows(in, tile, row, route_.transposes_a ? ends_group : ends_tile);
      begin_pass(in, ends_tile);
    } else {
      first_step_ = false;
      has_point_ &= !last_point && step_ != in[kTileLines] - 1;
      emitting_ &= step_ != last_row_;
      last_step_ = steps_left_ == 2;
      --steps_left_;
      ++step_;
      offset_ += in[kPitch];
    }
    return now;
  }

 private:
  enum Pass { kLoad, kTranspose, kGroups, kDrain };

  // Zero if `track` is one of the other two, and all ones if not.
  static constexpr int mask_except(int track, int one, int other) {
    return ((1 << one | 1 << other) >> track & 1) - 1;
  }

  // Where the tile that is being read starts, and where the next row of A lies. Tracks that a
  // cursor never moves in a product are left out, so that synthesis drops their adders.
  void locate(const Instruction& in, Point& tile, Point& row) const {
#pragma HLS inline
    for (int track = 0; track < kTracks; ++track) {
#pragma HLS unroll
      const int outer = walk_.outer[track] & mask_except(track, kDepth, kDepth);
      const int sums = walk_.sums[track] & mask_except(track, kOut, kLane);
      const int rows = walk_.rows[track] & mask_except(track, kB, kLane);
      const int ahead = in[origin(track)] + outer + sums, behind = emitting_at_[track];
      tile[track] = ahead;
      row[track] = (route_.transposes_a ? ahead : behind) + rows;
    }
  }

  // This cycle's signals.
  ArrayCycle describe(const Instruction& in, const Point& tile, const Point& row,
                      bool takes_group) const {
#pragma HLS inline
    const int depth = remaining(in, tile, kDepth, P), width = remaining(in, tile, kLane, Q);
    const bool by_columns = in[kArrayMode] == kTransposeB, fills = step_ < in[kTileLines];
    const bool has_line = route_.transposes_a ? has_point_ : step_ < (by_columns ? width : depth);
    ArrayCycle now;
    now.step = step_;
    now.ends_pass = last_step_;
    now.reads_b = pass_ == kLoad && fills;
    now.b_address = tile[kB] + (route_.transposes_a ? 0 : offset_);
    now.b_lanes = !has_line ? 0 : by_columns ? depth : width;
    now.stores_b = now.reads_b && walk_.sums.at_last();
    now.packed_address = tile[kOut] + offset_;
    now.reads_a = route_.transposes_a ? takes_group && fills : emitting_;
    now.a_address = row[kA];
    const bool has_row = now.reads_a && (has_point_ || !route_.transposes_a) && inside(in, row);
    now.a_lanes = has_row ? remaining(in, row, kDepth, P) : 0;
    now.transposes_b = pass_ == kTranspose && step_ < columns_;
    now.swaps = last_step_ && pass_ == (route_.transposes_b ? kTranspose : kLoad);
    now.emits = emitting_;
    now.slot = slot_;
    now.out_address = route_.transposes_a ? emitting_at_[kOut] + offset_ : row[kOut];
    now.out_lanes = remaining(in, emitting_at_, kLane, Q);
    now.first_tile = first_tile_;
    now.last_tile = last_tile_;
    return now;
  }

  // Notes which rows, if any, will go through the tile in the next pass.
  void queue_rows(const Instruction& in, const Point& tile, const Point& row, bool any) {
#pragma HLS inline
    emitting_ = any && !route_.packs;
    last_row_ = (route_.transposes_a ? remaining(in, row, kDepth, P) : in[kGroupRows]) - 1;
    for (int track = 0; track < kTracks; ++track) {
#pragma HLS unroll
      const int of_group = row[track], of_tile = tile[track];
      emitting_at_[track] = route_.transposes_a ? of_group : of_tile;
    }
  }

  void begin_pass(const Instruction& in, bool ends_tile) {
#pragma HLS inline
    done_ = pass_ == kDrain && finished_;
    if (ends_tile) {
      pass_ = route_.overlaps && !finished_ ? kLoad : kDrain;
    } else {
      pass_ = pass_ == kDrain                         ? kLoad
              : pass_ == kLoad && route_.transposes_b ? kTranspose
                                                      : kGroups;
    }
    const int group = in[kGroupRows];
    steps_left_ = pass_ == kLoad ? load_steps_ : pass_ == kTranspose ? transpose_steps_ : group;
    last_step_ = pass_ == kLoad ? load_steps_ == 1 : pass_ != kTranspose && group == 1;
    step_ = offset_ = 0;
    first_step_ = pass_ == kLoad;
    has_point_ = true;
  }

  const Route route_;
  const int columns_;  // of B, in one square of the transposer
  int load_steps_, transpose_steps_;
  Pass pass_ = kLoad;
  int step_ = 0, steps_left_, offset_ = 0;
  bool last_step_, first_step_ = true, finished_ = false, done_ = false;

  // The tile that is being read.
  Walk walk_;
  Cursor<kSums> tile_start_;
  bool has_point_ = true;    // this step has a point of the sum: the last tile may be short
  bool closes_sum_ = false;  // it has the sum's last point

  // The rows that are going through the present tile.
  Point emitting_at_;
  int last_row_ = 0, slot_ = 0;
  bool emitting_ = false, first_tile_ = true, last_tile_ = true;
};

}  // namespace bapipe
#endif
