//! The user's calls that make, flush and close endpoints.

use std::{
    net::SocketAddr,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{Ordering::SeqCst, fence},
    },
    time::Duration,
};

use ucs::{Result, Status};
use uct::{Peer, dial, interop};

use super::{ConnRequest, State, Worker};
use crate::{
    address::Address,
    connection::{Endpoint, EndpointParams, FlushPurpose, Link, LinkKey},
    request::{Call, Outcome},
};

pub enum Destination {
    /// With `loopback`, an endpoint to the worker itself is its own pair; without, the next one is.
    Worker {
        address: Address,
        loopback: bool,
    },
    Server {
        server: SocketAddr,
        from: Option<SocketAddr>,
        send_client_id: bool,
    },
    Client(Arc<ConnRequest>),
}

impl Worker {
    /// The endpoint lives until it is closed, or the worker is destroyed.
    pub fn create_endpoint(
        &self,
        destination: Destination,
        params: EndpointParams,
    ) -> Result<NonNull<Endpoint>> {
        self.failure().map_or_else(ucs::os::heap::check, |error| Err(error.clone()))?;
        self.meet_peers();
        let _turn = self.state.turn();
        self.state().net.zcopy.distrusts_peers |= params.peer_errors;
        let (link, sockets) = match destination {
            Destination::Worker { address, loopback } => {
                return self.with(|state| state.endpoint_to(address.0, loopback, params));
            }
            Destination::Server { server, from, send_client_id } => {
                self.call_server(server, from, send_client_id, params.peer_errors)?
            }
            Destination::Client(request) => self.answer_client(&request)?,
        };
        self.with(|State { net, .. }| {
            let ep = net.endpoints.insert(None, 0);
            ep.claim(params, None, Some(sockets));
            net.bind(&ep, link);
            Ok(NonNull::from(&*ep))
        })
    }

    /// Flushes every endpoint.
    pub fn flush(&self, call: &Call) -> Outcome {
        self.operate(call, |state, request| {
            let lost = state.take_losses();
            state.net.requests.finish(request.share(), lost);
            let sending: Vec<_> =
                state.ifaces.unacknowledged().into_iter().map(LinkKey::from_bits).collect();
            state.flushing().flush_all(&sending, request);
            self.fenced.set(self.fenced.get() && state.has_unsettled_accesses());
        })
    }
}

impl State {
    fn endpoint_to(
        &mut self,
        peer: Peer,
        loopback: bool,
        params: EndpointParams,
    ) -> Result<NonNull<Endpoint>> {
        let net = &mut self.net;
        let (is_self, known) =
            (peer.identity.id == net.transport.identity.id, net.endpoints.known_as(&peer));
        match net.door.as_ref().filter(|_| interop::is_ucx_peer(&peer)) {
            _ if known.is_some() => {}
            Some(door) => _ = door.routes(&peer)?,
            None => _ = dial::first_route(&net.ports, &peer)?,
        }
        let peer = known.unwrap_or_else(|| Arc::new(peer));
        let ep = net.endpoints.next_to(&peer, is_self && !loopback);
        // One that was made for the user stays on its link, unless that is closing without it.
        let stays = |link: &Link| link.takes_users() || ep.is_known.get();
        let link = Some(ep.link.get()).filter(|key| net.links.get(*key).is_some_and(stays));
        net.unbind(&ep);
        ep.status.set(Status::OK);
        if is_self && !ep.is_known.get() && net.transport.waker.is_none() {
            ep.is_to_self.set(true);
        }
        ep.claim(params, Some(peer), None);
        if let Some(link) = link {
            net.bind(&ep, link);
        } else if ep.has_peer_errors() {
            self.read_mail(Duration::ZERO);
            self.net.connect(&ep);
        }
        self.proto.streams.list_if_ready(ep.key);
        Ok(NonNull::from(&*ep))
    }
}

impl Endpoint {
    /// Replaces the error handler and the user's data, where given.
    pub fn modify(&self, params: &EndpointParams) {
        let _turn = self.worker().state.turn();
        self.set_handler(params);
    }

    /// Completes when what was started on the endpoint no longer needs this process.
    pub fn flush(&self, call: &Call) -> Outcome {
        let is_needless = |state: &mut State| {
            self.status.get() == Status::OK && state.flushing().is_needless(self.link.get())
        };
        if call.may_skip_request() && self.worker().with(is_needless) {
            fence(SeqCst);
            return Outcome::OK;
        }
        self.worker().operate(call, |state, request| {
            _ = state.take_losses();
            match self.status.get() {
                Status::OK => state.flushing().flush(
                    (self.link.get(), self.key),
                    FlushPurpose::Flush,
                    request,
                ),
                status => state
                    .net
                    .requests
                    .finish(request, if self.lost_nothing.get() { Status::OK } else { status }),
            }
        })
    }

    /// Frees the endpoint. With `force` its requests end at once, as cancelled; without, they go
    /// on, and the close completes as a flush would.
    ///
    /// # Safety
    /// `this` is a live endpoint, and is not used again.
    pub unsafe fn close(this: NonNull<Self>, force: bool, call: &Call) -> Outcome {
        // SAFETY: the endpoint lives until it is taken out of the table, and its worker longer.
        let (key, worker) =
            unsafe { (this.as_ref().key, this.as_ref().owner.cast::<Worker>().as_ref()) };
        if worker.is_inherited() {
            return Outcome::OK;
        }
        let _turn = worker.state.turn();
        let Some(ep) = worker.state().net.endpoints.get(key).cloned() else { return Outcome::OK };
        _ = worker.with(State::take_losses);
        // Callbacks of the requests that end here may still look at the endpoint.
        worker.end_now(|state| {
            state.net.endpoints.remove(&ep);
            state.proto.streams.close(&mut state.net, key);
            if force {
                state.close_by_force(&ep);
            }
        });
        worker.operate(call, |state, request| {
            // The service thread may have ended requests whose callbacks are still to come.
            request.keep_behind_others();
            if !ep.acts_as_socket() {
                request.forgive_departure();
            }
            let (link, is_lost) =
                (ep.link.get(), !force && ep.status.get().is_error() && !ep.lost_nothing.get());
            if !force && !is_lost {
                state.flushing().flush((link, key), FlushPurpose::Close, request.share());
            }
            state.net.announce_close(link);
            if !force && !is_lost {
                state.flushing().await_close(link, request.share());
            }
            state.net.unbind(&ep);
            state.net.requests.finish(request, if is_lost { ep.status.get() } else { Status::OK });
            state.serve_backlog();
            state.ifaces.reap();
            // UCX ends a forced close in its next progress call. Its io_demo counts on that call
            // reporting work, and otherwise goes to sleep with the close unnoticed.
            if force && state.net.backlog.last() != Some(&LinkKey::NONE) {
                state.net.backlog.push(LinkKey::NONE);
            }
        })
    }
}
