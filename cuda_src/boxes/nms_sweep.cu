// NMS, step 3: the greedy pass over one chunk's mask, by one block of 64 threads, a word of boxes at a time.
// Every thread settles that word for itself; then each applies its winners to a share of the later words.
// Winners are appended to `winners` by rank and to `keep` by index; kept_before[chunk] counts the earlier ones.
#include "box_tile.cuh"

extern "C" __global__ void __launch_bounds__(WORD)
    nms_sweep(const long long* mask, const bool* suppressed, const long long* order, long long start, long long stop,
              int chunk, long long* kept_before, long long* winners, long long* keep) {
  __shared__ Word gone[CHUNK_WORDS], diagonal[WORD];
  const int count = stop - start, words = (count + WORD - 1) / WORD, thread = threadIdx.x;
  for (int word = thread; word < words; word += WORD) {
    Word bits = 0;
#pragma unroll 8
    for (int bit = 0; bit < WORD; ++bit)
      bits |= Word(word * WORD + bit >= count || suppressed[start + word * WORD + bit]) << bit;
    gone[word] = bits;
  }
  long long kept = kept_before[chunk];
  for (int word = 0; word < words; ++word) {
    const long long* rows = mask + (long long)word * WORD * CHUNK_WORDS;
    diagonal[thread] = word * WORD + thread < count ? rows[thread * CHUNK_WORDS + word] : 0;
    __syncthreads();
    Word standing = ~gone[word];
#pragma unroll 8
    for (int bit = 0; bit < WORD; ++bit)
      if (standing >> bit & 1) standing &= ~diagonal[bit];
    if (standing >> thread & 1) {
      const long long place = kept + __popcll(standing & ((Word(1) << thread) - 1)), rank = start + word * WORD + thread;
      winners[place] = rank, keep[place] = order[rank];
    }
    kept += __popcll(standing);
    for (int later = word + 1 + thread; later < words; later += WORD) {
      Word bits = gone[later];
      for (Word marks = standing; marks;) bits |= rows[take_lowest(marks) * CHUNK_WORDS + later];
      gone[later] = bits;
    }
    __syncthreads();
  }
  if (thread == 0) kept_before[chunk + 1] = kept;
}
