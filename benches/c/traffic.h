/* Two-sided traffic between ranks 0 and 1, over any channel. The variant of a case is its channel.
 */
#ifndef TRAFFIC_H
#define TRAFFIC_H

#include "rounds.h"

/* A way to move the payload to the other rank. A send or receive may block. */
struct channel {
    void (*open)(void); /* Optional. */
    void (*send)(void);
    void (*recv)(void); /* Its completion calls payload_arrived. */
    void (*wait)(void); /* For every send and receive that has been started. */
    void (*send_ack)(void);
    void (*recv_ack)(void);
};

/* Ping-pong. */
extern const struct pattern latency;
/* Ping-pong whose sender rewrites, and whose receiver reads, the whole buffer. */
extern const struct pattern touched_latency;
/* A window of sends against a window of receives, then an acknowledgement, as in osu_bw. */
extern const struct pattern bandwidth;
/* A lone rank sends a window to itself, and receives it. */
extern const struct pattern loopback;

#endif
