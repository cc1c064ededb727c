/* What the fault scenarios share, on top of the support layer. A scenario checks data and statuses
 * itself, and prints what it measures as NAME=VALUE lines for its pytest file to judge. */
#pragma once

#include "job.h"
#include "sandbox.h"
#include "support.h"
#include "traffic.h"
#include "usage.h"

#include <stdio.h>
