// A cursor against the nest of loops that it stands for.
#include "engine/cursor.hpp"

#include "check.hpp"

using namespace bapipe;

static void walk_once(const Instruction& in, Cursor<kRows>& cursor, int points) {
  for (int point = 0; point < points; ++point) {
    for (int track = 0; track < kTracks; ++track) {
      int expected = 0, rest = point;
      for (int level = 0; level < kLevels; ++level) {
        const int trips = in[repeats(kRows, level)] + 1;
        expected += rest % trips * in[stride(kRows, level, track)];
        rest /= trips;
      }
      CHECK(cursor[track] == expected);
    }
    CHECK(cursor.at_last() == (point == points - 1));
    CHECK(cursor.advance(in) == (point == points - 1));
  }
}

int main() {
  for (int trial = 0; trial < 300; ++trial) {
    Instruction in;
    for (int field = 0; field < kRegisters; ++field) in[field] = random_int(-50, 50);
    int points = 1;
    for (int level = 0; level < kLevels; ++level) {
      in[repeats(kRows, level)] = random_int(0, 3);
      points *= in[repeats(kRows, level)] + 1;
    }
    Cursor<kRows> cursor(in);
    walk_once(in, cursor, points);
    walk_once(in, cursor, points);
  }
}
