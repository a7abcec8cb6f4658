// Joins the terms of rows into each table's norm, in an order that depends only on the ids.
#pragma once

#include "cuda/plan.h"

namespace tbegen::cuda {

// `terms` has one for each of the plan's sorted ids, and `result` a place for each table.
void launch_join_terms(const Context&, const Plan&, const double* terms, double order,
                       float* result);

}  // namespace tbegen::cuda
