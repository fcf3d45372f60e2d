// What the vector unit does in each cycle: counters and addresses, no data.
//
// The cycle model in bapipe_hls/_fpga/units/vector.py follows it.
#ifndef BAPIPE_VECTOR_CONTROL_HPP
#define BAPIPE_VECTOR_CONTROL_HPP

#include "cursor.hpp"

namespace bapipe {

// The operands that are read in one of the given ways, a bit each.
inline int operands_read(const Instruction& in, int ways) {
#pragma HLS inline
  int mask = 0;
  for (int i = 0; i < kOperands; ++i) {
#pragma HLS unroll
    mask |= (in[reads(i)] & ways) != 0 ? 1 << i : 0;
  }
  return mask;
}

inline int operands_in_band(const Instruction& in) {
#pragma HLS inline
  int mask = 0;
  for (int i = 0; i < kOperands; ++i) {
#pragma HLS unroll
    mask |= in[space(i)] >= kBand ? 1 << i : 0;
  }
  return mask;
}

// Which cycle of which point the unit is in. A point reads its operands in its first cycles, and
// computes in its last. The idle cycles before a block lie between the two. The function lanes
// work in its last Turns cycles.
template <class Config, int Turns>
class VectorControl {
 public:
  explicit VectorControl(const Instruction& in)
      : walk_(in),
        in_band_(operands_in_band(in)),
        each_point_(operands_read(in, kEachPoint)),
        each_block_(operands_read(in, kEachPoint | kEachBlock)),
        output_(in[kInPlace] ? 1 << kOut : 0),
        across_(Config::kReducesAcross && in[kAcross]),
        folds_(Config::kVectorFolds > 1 && (!in[kNarrow] || across_)),
        turns_(Turns > 1 && in[kUnary] != kIdentity && !in[kNarrow] ? Turns : 1),
        first_block_start_(waits_for(each_block_ | output_)),
        first_block_point_(waits_for(each_point_ | output_)),
        block_start_(waits_for(each_block_) + in[kIdleCycles]),
        point_(waits_for(each_point_)),
        pairing_start_(folds_ + in[kIdleCycles]),
        unread_(each_block_ | output_),
        left_(first_block_start_),
        ends_point_(left_ == 0),
        pairs_no_more_(!across_) {
#pragma HLS inline
  }

  bool done() const { return done_; }
  bool ends_point() const { return ends_point_; }
  bool computes() const { return ends_point_ || (folds_ && left_ == 1); }
  bool second_fold() const { return ends_point_ && folds_; }
  bool first_block() const { return first_block_; }
  bool last_block() const {
#pragma HLS inline
    const bool has_summed = walk_.sums.at_last();
    return has_summed & pairs_no_more();
  }
  bool pairs() const { return Config::kReducesAcross && pairs_; }
  bool has_slice() const { return left_ < turns_; }
  Small slice() const { return unsigned(left_) % Turns; }
  int slot() const { return slot_; }
  Small unread_in_band() const { return unread_ & in_band_; }
  Small unread_in_memory() const { return unread_ & ~in_band_; }
  void locate(const Instruction& in, Point& at) const { walk_.locate(in, at); }

  void advance(const Instruction& in) {
#pragma HLS inline
    const bool ends_block = walk_.rows.at_last();
    if (needed(ends_point_ && ends_block)) return advance(in, ends_block);
    advance(in, false);  // a copy without all that happens between blocks
  }

#ifdef BAPIPE_SPECIALISED
  // Calls `visit` with each point and its slot, from this one, which must not be its block's first,
  // up to the block's last. Those all start in the same state.
  template <class Visit>
  void skip_to_last_point(const Instruction& in, Visit visit) {
    Cursor<Config, kRows> rows(in);
    rows = walk_.rows;
    int slot = slot_;
    Point first, at, next;
    locate(in, at);
    BAPIPE_LANES for (int i = 0; i < kTracks; ++i) first[i] = at[i] - rows[i];
    while (!rows.at_last()) {
      rows.advance(in);
      BAPIPE_LANES for (int i = 0; i < kTracks; ++i) next[i] = first[i] + rows[i];
      visit(at, next, slot++);
      at = next;
    }
    walk_.rows = rows;
    slot_ = slot;
  }
  bool is_within_block() const { return slot_ != 0 && !walk_.rows.at_last(); }
#endif

 private:
  void advance(const Instruction& in, bool ends_block) {
#pragma HLS inline
    const bool ends_sum = ends_block & last_block();
    const bool ends_words = ends_block & walk_.sums.at_last();
    const bool ends_point = ends_point_, first_next = ends_block ? ends_sum : first_block_;
    if (ends_point) {
      done_ = ends_sum & walk_.outer.at_last();
      left_ = next<int>(ends_block, first_block_start_, block_start_, pairing_start_,
                        first_block_point_, point_, folds_);
      ends_point_ = next(ends_block, first_block_start_ == 0, block_start_ == 0,
                         pairing_start_ == 0, first_block_point_ == 0, point_ == 0, !folds_);
      unread_ = (ends_block ? each_block_ : each_point_) | (first_next ? output_ : 0);
      slot_ = ends_block ? 0 : slot_ + 1;
      first_block_ = first_next;
      walk_.rows.advance(in);
    } else {
      ends_point_ = left_ == 1;
      --left_;
      unread_ = after_first(unread_in_band()) | after_first(unread_in_memory());
    }
    if (Config::kReducesAcross && (ends_point & ends_words)) {
      pairs_ = !ends_sum;
      pairs_no_more_ = ends_sum ? !across_ : (unpaired_ & 2) != 0;
      unpaired_ = ends_sum ? Config::kLanes : unpaired_ >> 1;
    }
    if (ends_point & ends_block & (ends_sum | !ends_words)) walk_.sums.advance(in);
    if (ends_point & ends_sum) walk_.outer.advance(in);
  }

  bool pairs_no_more() const { return !Config::kReducesAcross || pairs_no_more_; }

  static Small after_first(Small operands) {
#pragma HLS inline
    return operands & (operands << 1 | operands << 2 | operands << 3);
  }

  static int count(Small operands) {
#pragma HLS inline
    return (operands & 1) + (operands >> 1 & 1) + (operands >> 2 & 1) + (operands >> 3 & 1);
  }

  // The cycles after its first that a point takes, if it reads these operands.
  int waits_for(Small operands) const {
#pragma HLS inline
    const int reads = larger(count(operands & in_band_), count(operands & ~in_band_));
    return larger(reads, turns_) - 1 + folds_;
  }

  // Chooses by what the next point is.
  template <class T>
  T next(bool ends_block, T first_block_start, T block_start, T pairing_start, T first_block_point,
         T point, T pairing_point) const {
#pragma HLS inline
    const T after_words = pairs_no_more() ? first_block_start : pairing_start;
    const T starting = walk_.sums.at_last() ? after_words : block_start;
    const T later_point = pairs() ? pairing_point : point;
    const T going_on = first_block_ ? first_block_point : later_point;
    return ends_block ? starting : going_on;
  }

  Walk<Config> walk_;
  const Small in_band_, each_point_, each_block_, output_;  // a bit for each operand
  const bool across_, folds_;
  const int turns_;
  const int first_block_start_, first_block_point_, block_start_, point_;  // from `waits_for`
  const int pairing_start_;
  Small unread_, unpaired_ = Config::kLanes;  // the lanes that still hold a partial result
  int left_, slot_ = 0;
  bool ends_point_, first_block_ = true, done_ = false;
  bool pairs_no_more_, pairs_ = false;
};

}  // namespace bapipe
#endif
