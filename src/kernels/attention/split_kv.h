// The end of attention on portable targets, where a team of threads finishes each query. Where the queries are too
// few to fill the card, several groups each take a part of the keys, and the last of them merges the parts.
#ifndef TERCEL_KERNELS_ATTENTION_SPLIT_KV_H
#define TERCEL_KERNELS_ATTENTION_SPLIT_KV_H

#include "kernels/attention/attention.h"

enum { TEAM_RUN = 4, MOST_THREAD_OUTPUTS = 64, LONG_KEYS = 512 };

typedef struct Teams {
  Scores *scores; // its corner is the thread's query
  int size;
  int parts;
  Val query, member; // the thread's in the block, and its place in the team
} Teams;

// A thread's share of a query's outputs, before they are divided by the total.
typedef struct Share {
  Val maximum, total;
  Val values[MOST_THREAD_OUTPUTS];
} Share;

int64_t attention_tile_count(const Scores *scores, int block_queries); // by the hints
// Whether a few queries meet a cache of keys that may come to any length.
bool attention_keys_grow(const Scores *scores);
// Follows scores_begin_blocks, and puts the parts on axis 1 of the grid.
Teams teams_create(Scores *scores);

// Members take turns with the runs of a row.
static inline int teams_turns(const Teams *teams) {
  return (int)ceil_div(teams->scores->width / TEAM_RUN, teams->size);
}
Val teams_run(const Teams *teams, int turn);
Val teams_has_run(const Teams *teams, int turn); // of the outputs; a mask
void teams_finish(const Teams *teams, const Share *share);

// Where this group leaves a float of its part: the outputs of a query are followed by its maximum and its total.
KirAddress teams_part_place(const Teams *teams, Val query, Val column);
void teams_leave_part(const Teams *teams, const Share *share);
void teams_merge_parts(const Teams *teams); // finishes too

#endif
