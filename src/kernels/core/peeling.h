// Full vectors along a last axis whose length is odd or open, by loop peeling. Each row starts at another alignment, so
// its vectors start where the leading access is aligned, and the elements before and after them are taken one by one:
//
//   memory   |       |       |       |       |       |
//   row          e e v v v v v v v v v v v v e e e         e: an edge element, v: part of a vector
//
// A load with another alignment, such as a bias, is shifted out of the aligned vectors around it.
#ifndef TERCEL_KERNELS_CORE_PEELING_H
#define TERCEL_KERNELS_CORE_PEELING_H

#include "kernels/core/space.h"

typedef struct Peeling {
  const Body *body;
  int width;  // 0 if the body is not peeled
  Dim lead;   // the index of the leading access
  int margin; // the least elements in each edge, which keep the reach of shifted loads within the row
  int edges;  // the most elements in both edges together
} Peeling;

// The body must have no row axes, or the last axis alone.
Peeling peeling_choose(const Gen *gen, const Body *body);
Evaluator *peeling_evaluator(Gen *gen, const Peeling *peeling); // of the vectors; the edges take one of width 1
// Like space_of, with a place along the last axis for each vector, or each edge element, that a row may have.
Space peeling_vectors(const Peeling *peeling, unsigned axes);
Space peeling_edges(const Peeling *peeling, unsigned axes);
// Each turns the number of a vector, or of an edge element, along the point's last axis into its place in the row.
void peeling_place_vector(Gen *gen, const Peeling *peeling, Point *point);
void peeling_place_edge(Gen *gen, const Peeling *peeling, Point *point);

#endif
