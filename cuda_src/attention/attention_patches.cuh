// Another way to deal out attention's queries. In an encoder each pixel is a query that samples around itself.
// Taking a level in strips of STRIP_ROWS rows, column by column, makes a block's queries a compact patch,
// whose samples fall on few pixels. Only the order of the work changes, so it is right for any queries.
#include "attention.cuh"

DEVICE unsigned in_strip_order(unsigned turn, const Level* levels) {
  constexpr int points[LEVELS] = {POINTS_PER_LEVEL};
  Level level = {};
  int first_sample = 0;
#pragma unroll
  for (int index = 0; index < LEVELS; ++index) {
    const Level next = levels[min(first_sample, SAMPLES - 1)];
    if (turn - next.start < unsigned(next.width) * next.height) level = next;
    first_sample += points[index];
  }
  if (!level.sound) return turn;
  const unsigned within = turn - level.start, top = within / level.width / STRIP_ROWS * STRIP_ROWS;
  const unsigned rows = min(unsigned(STRIP_ROWS), level.height - top), place = within - top * level.width;
  return level.start + (top + place % rows) * level.width + place / rows;
}

// A block takes `per_block` queries of one (image, head). This is the one at `place` among them.
DEVICE Query query_in_patch(unsigned place, unsigned per_block, const Level* levels, int pixels, int queries,
                            int heads) {
  const unsigned patches = (queries + per_block - 1) / per_block;
  const unsigned head = blockIdx.x % heads, patch = blockIdx.x / heads % patches, image = blockIdx.x / heads / patches;
  const unsigned turn = patch * per_block + place;
  Query query(pixels, queries, heads);
  query.active = turn < queries;
  query.index = (long long)image * queries;
  if (query.active) query.index += queries == pixels ? in_strip_order(turn, levels) : turn;
  query.row = query.index * heads + head;
  query.first_value_row = (long long)image * pixels * heads + head;
  return query;
}
