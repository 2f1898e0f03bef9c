// A stencil's strips: a thread holds one pack of each of several rows.

//@ strip:
// The array is read as lines of `pitch` elements, a whole number of packs, so every access is aligned whatever
// the length of a row. The element below is then one line on and `row_skew` to the right.
struct strip {
  int length, pitch, row_skew;
  int first, end, first_column, end_column;  // Of the elements to work out.
  int start, column;                         // Of this thread's first pack.
  bool is_leftmost, is_rightmost, is_spare;  // The first two have no neighbour to shuffle with on that side.
};

//@ strip_of: strip
template <int Width, int Rows>
__device__ inline strip strip_of(int length, int first_row, int end_row, int first_column, int end_column) {
  strip own;
  own.length = length;
  own.pitch = (length + Width / 2 - 1) & -Width;
  own.row_skew = length - own.pitch;
  own.first = first_row * length + first_column;
  own.end = (end_row - 1) * length + end_column;
  own.first_column = first_column;
  own.end_column = end_column;
  // With an even number of threads to a line, none is both leftmost and rightmost.
  const unsigned across = unsigned(own.pitch + Width) / (2 * Width) * 2;
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, down = thread / across, along = thread - down * across;
  own.start = (first_row * length & -Width) + down * Rows * own.pitch + along * Width;
  own.column = unsigned(own.start) % unsigned(length);
  own.is_leftmost = along == 0 || threadIdx.x % 32 == 0;
  own.is_rightmost = along == across - 1 || threadIdx.x % 32 == 31;
  own.is_spare = int(along * Width) == own.pitch;
  return own;
}

//@ window: pack
// On each line, a pack and `Side` words of each of its neighbours.
template <class Element, int Lines, int Side> struct window {
  unsigned words[Lines][Side + 4 + Side];
};

//@ load_window: window strip copy
template <int Words, class Element>
__device__ inline void load_part(unsigned *words, const Element *buffer, int at, int first, int end, bool is_inside) {
  const int count = Words * 4 / sizeof(Element);
  pack<Element, count> values = {};
  if (is_inside || (at >= first && at + count <= end)) {
    halfconv::copy<4 * Words>(&values, buffer + at);
  } else if (at + count > first && at < end) {
#pragma unroll
    for (int lane = 0; lane < count; ++lane)
      if (at + lane >= first && at + lane < end) values[lane] = buffer[at + lane];
  }
#pragma unroll
  for (int word = 0; word < Words; ++word) words[word] = reinterpret_cast<unsigned *>(&values)[word];
}
template <bool IsInside, class Element, int Lines, int Side>
__device__ inline void load_lines(window<Element, Lines, Side> &lines, const Element *buffer, strip own, int top,
                                  int first, int end) {
  const int width = 16 / sizeof(Element), beside = own.is_leftmost ? -Side * width / 4 : width;
#pragma unroll
  for (int line = 0; line < Lines; ++line)
    load_part<4>(lines.words[line] + Side, buffer, top + line * own.pitch, first, end, IsInside);
  if (!Side || !(own.is_leftmost || own.is_rightmost)) return;
#pragma unroll
  for (int line = 0; line < Lines; ++line)
    load_part<Side + !Side>(lines.words[line], buffer, top + beside + line * own.pitch, first, end, IsInside);
}
// The stencil reads from `least` to `greatest` elements on from its centre. Nothing outside that range is touched.
template <int Top, int Lines, int Side, class Element>
__device__ inline window<Element, Lines, Side> load_window(const Element *buffer, strip own, int least, int greatest) {
  const int width = 16 / sizeof(Element), top = own.start + Top * own.pitch;
  const int first = own.first + least, end = own.end + greatest;
  window<Element, Lines, Side> lines = {};
  if (top - width >= first && top + (Lines - 1) * own.pitch + 2 * width <= end)
    load_lines<true>(lines, buffer, own, top, first, end);
  else
    load_lines<false>(lines, buffer, own, top, first, end);
  return lines;
}

//@ with_sides: window strip
// Fills in `reach` elements on each side of each pack.
template <class Element, int Lines, int Side>
__device__ inline window<Element, Lines, Side> with_sides(window<Element, Lines, Side> lines, strip own, int reach) {
#pragma unroll
  for (int line = 0; line < Lines; ++line) {
    unsigned *words = lines.words[line], loaded[Side];
#pragma unroll
    for (int word = 0; word < Side; ++word) loaded[word] = words[word];
#pragma unroll
    for (int word = 0; word < Side; ++word) {
      if (4 * word >= reach * int(sizeof(Element))) continue;
      const unsigned left = __shfl_up_sync(~0u, words[Side + 3 - word], 1);
      const unsigned right = __shfl_down_sync(~0u, words[Side + word], 1);
      words[Side - 1 - word] = own.is_leftmost ? loaded[Side - 1 - word] : left;
      words[Side + 4 + word] = own.is_rightmost ? loaded[word] : right;
    }
  }
  return lines;
}

//@ pack_at: window
// The pack that starts `shift` elements along a line. Both are constants once loops are unrolled.
template <class Element, int Lines, int Side>
__device__ inline pack<Element, 16 / sizeof(Element)> pack_at(const window<Element, Lines, Side> &lines, int line,
                                                              int shift) {
  const int byte = 4 * Side + shift * int(sizeof(Element));
  const unsigned *words = lines.words[line] + byte / 4;
  pack<Element, 16 / sizeof(Element)> values;
#pragma unroll
  for (int word = 0; word < 4; ++word)
    reinterpret_cast<unsigned *>(&values)[word] = byte % 4 ? __byte_perm(words[word], words[word + 1], 0x5432) : words[word];
  return values;
}

//@ store_strip: strip store copy
// A bit for each lane from `first` to below `end`.
template <int Width> __device__ inline unsigned lanes_between(int first, int end) {
  return ~(~0u << (end < 0 ? 0 : end < Width ? end : Width)) & ~0u << (first < 0 ? 0 : first < Width ? first : Width);
}
template <class Element, int Width, int Rows>
__device__ inline void store_strip(Element *buffer, strip own, const pack<Element, Width> (&values)[Rows]) {
  if (own.is_spare) return;
  const int last_column = own.column - (Rows - 1) * own.row_skew;
  if (own.start >= own.first && own.start + (Rows - 1) * own.pitch + Width <= own.end &&
      (own.row_skew > 0 ? last_column : own.column) >= own.first_column &&
      (own.row_skew > 0 ? own.column : last_column) + Width <= own.end_column) {
#pragma unroll
    for (int row = 0; row < Rows; ++row) halfconv::store(buffer + (own.start + row * own.pitch), values[row]);
    return;
  }
#pragma unroll
  for (int row = 0; row < Rows; ++row) {
    const int at = own.start + row * own.pitch, left = own.first_column - own.column, right = own.end_column - own.column;
    if (left <= 0 && right >= Width && at >= own.first && at < own.end) {
      halfconv::store(buffer + at, values[row]);
    } else {  // A pack may hold the end of one row and the start of the next.
      unsigned mask = lanes_between<Width>(left, right) | lanes_between<Width>(left + own.length, right + own.length);
      mask &= lanes_between<Width>(own.first - at, own.end - at);
      typedef typename word<sizeof(Element)>::type Bits;
      const unsigned *words = reinterpret_cast<const unsigned *>(&values[row]);
#pragma unroll
      for (int lane = 0; lane < Width; ++lane)
        if (mask & 1 << lane)
          reinterpret_cast<Bits *>(buffer + at)[lane] = Bits(words[lane * 4 / Width] >> lane * 128 / Width % 32);
    }
    own.column -= own.row_skew;
    own.column += own.column < 0 ? own.length : own.column >= own.length ? -own.length : 0;
  }
}
