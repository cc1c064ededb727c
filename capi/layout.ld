/* Puts together the code that runs together. A pattern that no longer matches costs memory or speed,
 * which `make bench` reports, and nothing else. */
SECTIONS {
  /* Small tagged messages, which then take few of the processor's page translations. */
  .text.messages : {
    *(.text.ucp_worker_progress .text.ucp_tag_send_nbx .text.ucp_tag_recv_nbx .text.ucp_request_free)
    *(.text.*4rucx3ucp3tag* .text.*3ucp6worker5rings* .text.*3ucp6worker8progress*rings*)
    *(.text.*3ucp3tag4post* .text.*3ucp3tag4recv* .text.*3ucp3tag10unexpected* .text.*3ucp6upcall*)
    *(.text.unlikely.*take_other_tag*)
  }
  /* Making a context and a worker. The kernel maps 64 KiB around each fault, so the 100 KiB that
   * run would make over 1 MiB resident if they were scattered over the library. */
  .text.startup : {
    *(.text.ucp_init* .text.ucp_config_* .text.ucp_worker_create)
    *(.text.*3ucp7context* .text.*3ucp6worker6Worker9create_on*)
    *(.text.*3uct8registry* .text.*3uct*4open17h* .text.*3uct*7open_as* .text.*3uct*Identity3new*)
    *(.text.*3uct*query_devices* .text.*3uct*is_present* .text.*drop_in_place*IbPort*)
    *(.text.*3ucm3gpu5watch*)
    *(.text.*3ucs6config* .text.*ucs..config* .text.*3ucs2os* .text.*3ucs4wire*)
    *(.text.*getrandom* .text.*9call_once* .text.*4once* .text.*9once_lock*)
    *(.text.*7raw_vec* .text.*5alloc3vec* .text.*alloc..vec..into_iter* .text.*5alloc6borrow*)
    *(.text.*drop_in_place*alloc..string* .text.*drop_in_place*std..[ip][oa]*)
    *(.text.*core..iter..adapters..flatten* .text.*core..iter..adapters..filter..* .text.*core..fmt..Pointer*)
    *(.text.*4core3str* .text.*core..str..pattern* .text.*4core3fmt* .text.*5alloc3fmt* .text.*5alloc6string*)
    *(.text.*3std2fs* .text.*3std2io* .text.*3std3env* .text.*3std4path*)
    *(.text.*3std3sys2fs* .text.*3std3sys3env* .text.*3std3sys3pal* .text.*3std3sys4args* .text.*__rust_alloc*)
  }
} INSERT BEFORE .text;
