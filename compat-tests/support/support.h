/* Support for C tests that run, as one binary, on stock UCX and on rucx.
 * Build a test with -D_GNU_SOURCE, every .c file of this directory, and -lucp -lucs -ldl -pthread. */
#pragma once

#include "check.h"
#include "data.h"
#include "node.h"
#include "op.h"
#include "peer.h"
#include "wait.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>
