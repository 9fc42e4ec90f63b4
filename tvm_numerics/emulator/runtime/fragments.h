// A matrix whose elements are spread over the registers of a warp's lanes.
#pragma once
#include "numbers.h"

namespace emu {

struct Fragment {
  Type type;
  unsigned elements;         // of each lane
  const uint16_t* position;  // by lane and element: row * columns + column
};

// Calls visit(lane, register index, bit shift, position) for each element.
template <class Visit>
void for_each_element(const Fragment& fragment, unsigned lanes, Visit visit) {
  unsigned bits = bits_of(fragment.type), register_bits = bits > 32 ? 64 : 32;
  const uint16_t* position = fragment.position;
  for (unsigned lane = 0; lane < lanes; ++lane) {
    unsigned index = 0, shift = 0;
    for (unsigned i = 0; i < fragment.elements; ++i) {
      visit(lane, index, shift, *position++);
      if ((shift += bits) == register_bits) ++index, shift = 0;
    }
  }
}

}  // namespace emu
