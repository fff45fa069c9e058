// NMS, step 3: the greedy pass over one chunk's mask, by one block, a word of boxes at a time.
// All threads fetch that word's rows into shared memory at once, so that no load waits for a decision. Each of
// the first 64 then settles the word for itself, and applies its winners to one of the later words.
// Winners are appended to `winners` by rank and to `keep` by index; kept_before[chunk] counts the earlier ones.
#include "box_tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    nms_sweep(const long long* mask, const bool* suppressed, const long long* order, long long start, long long stop,
              int chunk, long long* kept_before, long long* winners, long long* keep) {
  __shared__ Word gone[CHUNK_WORDS], rows[WORD][WORD];  // a longer row is taken in slabs
  const int count = stop - start, words = (count + WORD - 1) / WORD, thread = threadIdx.x;
  for (int word = thread; word < words; word += THREADS) {
    Word bits = 0;
#pragma unroll 8
    for (int bit = 0; bit < WORD; ++bit)
      bits |= Word(word * WORD + bit >= count || suppressed[start + word * WORD + bit]) << bit;
    gone[word] = bits;
  }
  long long kept = kept_before[chunk];
  __syncthreads();
  constexpr int SHARE = WORD * WORD / THREADS;  // of the rows, for each thread
  const int column = thread % WORD, first_row = thread / WORD * SHARE;
  for (int word = 0; word < words; ++word) {
    const Word candidates = ~gone[word];
    Word standing = candidates;
    const long long rank = start + word * WORD + column, index = candidates >> column & 1 ? order[rank] : 0;
    for (int slab = word; slab < words && candidates; slab += WORD) {
      const int later = slab + column;
      Word fetched[SHARE];
#pragma unroll
      for (int i = 0; i < SHARE; ++i) {
        const long long row = word * WORD + first_row + i;
        fetched[i] = later < words && candidates >> (first_row + i) & 1 ? mask[row * CHUNK_WORDS + later] : 0;
      }
#pragma unroll
      for (int i = 0; i < SHARE; ++i) rows[first_row + i][column] = fetched[i];
      __syncthreads();
      if (thread < WORD && slab == word) {
#pragma unroll 16
        for (int bit = 0; bit < WORD; ++bit) standing &= ~(rows[bit][0] & -(standing >> bit & 1));
        if (standing >> thread & 1) {
          const long long place = kept + __popcll(standing & ((Word(1) << thread) - 1));
          winners[place] = rank, keep[place] = index;
        }
        kept += __popcll(standing);
      }
      if (thread < WORD && later > word && later < words) {
        Word bits = gone[later];
#pragma unroll 16
        for (int bit = 0; bit < WORD; ++bit) bits |= rows[bit][column] & -(standing >> bit & 1);
        gone[later] = bits;
      }
      __syncthreads();
    }
  }
  if (thread == 0) kept_before[chunk + 1] = kept;
}
