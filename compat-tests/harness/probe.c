/* The smallest program that uses UCX, for the harness's own tests. */
#include <ucp/api/ucp.h>

#include "mapped.h"

int main(void)
{
    check_mapped_library();
    puts(ucp_get_version_string());
    return 0;
}
