// Matrix products on tensor cores. Blocks have 128 threads along x, and all of them make every call.

//@ factor:
// `count` vectors, `depth` long, that each meet every vector of the other factor. A block starts at vector `first`.
// `pitch` leads to the next vector if `IsAlongSum`, and otherwise to each vector's next element.
template <class Element, bool IsAlongSum> struct factor {
  const Element *start;
  int pitch, first, count;
};

//@ along_sum: factor
template <class Element>
__device__ inline factor<Element, true> along_sum(const Element *start, int pitch, int first, int count) {
  return {start, pitch, first, count};
}

//@ across_sum: factor
template <class Element>
__device__ inline factor<Element, false> across_sum(const Element *start, int pitch, int first, int count) {
  return {start, pitch, first, count};
}

//@ product_tile:
// A square of sums, 64 or 128 on a side, in parts of 64 by 64. Each of the four warps holds a quarter of every part.
struct product_tile {
  nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> sums[4][4];
  bool is_empty = true;
  // For one tile of a factor. Its rows are padded by 16 bytes against bank conflicts.
  static constexpr int cells = 128 * (32 + 8);
  // It holds two tiles of each factor, and later one part of the sums.
  __device__ static void *scratch() {
    __shared__ __align__(32) uint4 words[4 * cells / 8];
    return words;
  }
};

//@ tile_stream: factor
// A thread's share of taking a factor through shared tiles of `step` terms, a `Word` at a time.
template <int Side, class Word, class Element, bool IsAlongSum> struct tile_stream {
  static constexpr int step = 4096 / Side, length = IsAlongSum ? step : Side, width = sizeof(Word) / sizeof(Element);
  // A turn takes `down` rows of `across` words. A row takes `beside` turns.
  static constexpr int across = length / width < 32 ? length / width : 32, beside = length / width / across;
  static constexpr int down = 128 / across, turns = 32 / width, padded = length + 8;
#if __CUDA_ARCH__ >= 800
  static constexpr bool is_direct = sizeof(Word) == 16;
#else
  static constexpr bool is_direct = false;
#endif
  const int row = threadIdx.x / across, column = threadIdx.x % across * width, pitch, vectors;
  const Element *from, *fragments;
  Element *to;
  Word held[turns] = {};

  // Its warp multiplies the first 32 of every 64 vectors, or the `second`.
  __device__ tile_stream(factor<Element, IsAlongSum> source, Element *tile, int second)
      : pitch(source.pitch), vectors(source.count - source.first),
        from(source.start + size_t(IsAlongSum ? source.first + row : row) * pitch + (IsAlongSum ? column : source.first + column)),
        fragments(tile + second * 32 * (IsAlongSum ? padded : 1)), to(tile + (row * padded + column)) {}
  __device__ int distance(int terms) const { return IsAlongSum ? terms : terms * pitch; }
  __device__ Word *cell(int turn) const {
    return reinterpret_cast<Word *>(to + turn / beside * down * padded) + turn % beside * across;
  }
  __device__ bool is_inside(int turn, int terms) const {
    return turn / beside * down < (IsAlongSum ? vectors : terms) - row &&
           turn % beside * across * width < (IsAlongSum ? terms : vectors) - column;
  }
  template <bool IsWhole> __device__ __forceinline__ void copy_words(const Element *start, int terms) {
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      const Word *word = reinterpret_cast<const Word *>(start) + turn % beside * across;
      if (is_direct)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(unsigned(__cvta_generic_to_shared(cell(turn)))), "l"(__cvta_generic_to_global(word)),
                        "r"(is_inside(turn, terms) ? 16 : 0) : "memory");
      else if (IsWhole || is_inside(turn, terms)) held[turn] = *word;
      if (turn % beside == beside - 1) start += size_t(down) * pitch;
    }
  }
  // Starts on a tile of which `terms` terms exist. Zeros fill the rest, if no fuller tile came before.
  __device__ __forceinline__ void fetch(const Element *start, int terms) {
    if (is_direct || is_inside(turns - 1, terms)) copy_words<true>(start, terms);
    else if (is_inside(0, terms)) copy_words<false>(start, terms);
  }
  // Ends what `fetch` began. The block must then meet.
  __device__ __forceinline__ void finish() const {
    if (is_direct) asm volatile("cp.async.wait_all;" ::: "memory");
#pragma unroll
    for (int turn = 0; turn < (is_direct ? 0 : turns); ++turn) *cell(turn) = held[turn];
  }
  template <class Fragment> __device__ void read(Fragment &fragment, int which, int term) const {
    const int vector = which / 2 * 64 + which % 2 * 16;
    nvcuda::wmma::load_matrix_sync(fragment, fragments + (IsAlongSum ? vector * padded + term : term * padded + vector), padded);
  }
};

//@ add_tiles: product_tile tile_stream
template <bool IsRowMajor> struct fragment_layout { typedef nvcuda::wmma::row_major type; };
template <> struct fragment_layout<false> { typedef nvcuda::wmma::col_major type; };
// While one pair of tiles is multiplied, the next is on its way. The last pair goes first, since only it may be short.
template <int Side, class Word, class Element, bool Left, bool Right>
__device__ __forceinline__ void add_tiles(product_tile &tile, factor<Element, Left> left, factor<Element, Right> right,
                                          int depth) {
  namespace wmma = nvcuda::wmma;
  const int step = 4096 / Side, count = Side / 32, cells = product_tile::cells, last = (depth - 1) & -step;
  Element *const scratch = static_cast<Element *>(product_tile::scratch());
  tile_stream<Side, Word, Element, Left> rows(left, scratch, threadIdx.x / 64);
  tile_stream<Side, Word, Element, Right> columns(right, scratch + cells, threadIdx.x / 32 % 2);
#pragma unroll
  for (int one = 0; one < count * count; ++one)
    if (tile.is_empty) wmma::fill_fragment(tile.sums[one / count][one % count], 0.0f);
  rows.fetch(rows.from + rows.distance(last), depth - last);
  columns.fetch(columns.from + columns.distance(last), depth - last);
#pragma unroll 1
  for (int next = 0, swap = 2 * cells; next <= last; next += step, swap = -swap) {
    rows.finish();
    columns.finish();
    __syncthreads();
    rows.to += swap;
    columns.to += swap;
    if (next < last) {
      rows.fetch(rows.from, step);
      columns.fetch(columns.from, step);
      rows.from += rows.distance(step);
      columns.from += columns.distance(step);
    }
#pragma unroll
    for (int at = 0; at < step; at += 16) {
      wmma::fragment<wmma::matrix_a, 16, 16, 16, Element, typename fragment_layout<Left>::type> of_rows[count];
      wmma::fragment<wmma::matrix_b, 16, 16, 16, Element, typename fragment_layout<!Right>::type> of_column;
#pragma unroll
      for (int row = 0; row < count; ++row) rows.read(of_rows[row], row, at);
#pragma unroll
      for (int column = 0; column < count; ++column) {
        columns.read(of_column, column, at);
#pragma unroll
        for (int row = 0; row < count; ++row)
          wmma::mma_sync(tile.sums[row][column], of_rows[row], of_column, tile.sums[row][column]);
      }
    }
    rows.fragments += swap;
    columns.fragments += swap;
  }
  __syncthreads();
}

//@ add_product: add_tiles
// Whether all its rows in memory start and end on 16 bytes.
template <class Element, bool IsAlongSum> __device__ inline bool is_in_words(factor<Element, IsAlongSum> one, int depth) {
  return (unsigned(reinterpret_cast<size_t>(one.start)) / 2 | one.pitch | (IsAlongSum ? depth : one.count)) % 8 == 0;
}
// Adds to each sum the dot product of its row's vector and its column's.
template <class Rows, class Columns>
__device__ __forceinline__ void add_product(product_tile &tile, unsigned side, Rows rows, Columns columns, int depth) {
  if (rows.first >= rows.count || columns.first >= columns.count) return;
  if (halfconv::is_in_words(rows, depth) && halfconv::is_in_words(columns, depth)) {
    if (side == 64) halfconv::add_tiles<64, uint4>(tile, rows, columns, depth);
    else halfconv::add_tiles<128, uint4>(tile, rows, columns, depth);
  } else {
    if (side == 64) halfconv::add_tiles<64, unsigned short>(tile, rows, columns, depth);
    else halfconv::add_tiles<128, unsigned short>(tile, rows, columns, depth);
  }
  tile.is_empty = false;
}

//@ sums_of: product_tile
// One part of the sums, in rows of 72, which all threads may read until the next call. Parts are taken in order.
__device__ __forceinline__ const float *sums_of(const product_tile &tile, int part) {
  float *const sums = static_cast<float *>(product_tile::scratch());
  float *const own = sums + threadIdx.x / 64 * 32 * 72 + threadIdx.x / 32 % 2 * 32;
  if (tile.is_empty) return sums;
  if (part > 0) __syncthreads();
#pragma unroll
  for (int which = 0; which < 4; ++which) {
    if (which != part) continue;
#pragma unroll
    for (int one = 0; one < 4; ++one)
      nvcuda::wmma::store_matrix_sync(own + one / 2 * 16 * 72 + one % 2 * 16,
                                      tile.sums[which / 2 * 2 + one / 2][which % 2 * 2 + one % 2], 72,
                                      nvcuda::wmma::mem_row_major);
  }
  __syncthreads();
  return sums;
}

//@ rows_aligned:
// Whether rows that start here, `pitch` elements apart, all start on 16 bytes.
template <class Element> __device__ inline bool rows_aligned(const Element *start, int pitch) {
  return (reinterpret_cast<size_t>(start) | pitch * sizeof(Element)) % 16 == 0;
}
