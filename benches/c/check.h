#ifndef CHECK_H
#define CHECK_H

#include <ucs/type/status.h>

#include "team.h"

static inline void check(ucs_status_t status, const char *what)
{
    if (status != UCS_OK) die("%s: %s", what, ucs_status_string(status));
}

#endif
