//! Calls into the user's code, made while the core is not borrowed.

use crate::{Handle, Info, Worker, endpoint::EpKey, listener::Knock, request::Request};

pub(crate) enum Upcall {
    Request(Handle),
    /// The oldest active message that has arrived.
    ActiveMessage,
    EndpointFailed(EpKey),
    Knock(Box<Knock>),
}

impl Worker {
    /// Makes every queued call, and counts them. The caller holds the worker's lock.
    #[inline(never)]
    pub(crate) fn make_upcalls(&self) -> u32 {
        let mut count = 0;
        loop {
            let Some(upcall) = self.state().core.completions.upcalls.pop_front() else {
                return count;
            };
            count += 1;
            match upcall {
                Upcall::Request(handle) => self.call_back(handle),
                Upcall::ActiveMessage => self.call_am_handler(),
                Upcall::EndpointFailed(key) => self.call_error_handler(key),
                Upcall::Knock(knock) => self.call_listener(*knock),
            }
        }
    }

    #[inline(always)]
    pub(crate) fn call_back(&self, handle: Handle) {
        if handle.publish() {
            self.free_released(handle);
        }
    }

    /// The same for [`Request::succeed`].
    #[inline(always)]
    pub(crate) fn succeed(&self, request: Request, info: Info) {
        let handle = request.handle();
        if request.succeed(info) {
            self.free_released(handle);
        }
    }

    #[cold]
    #[inline(never)]
    fn free_released(&self, handle: Handle) {
        self.state().core.completions.put(handle);
    }

    /// Runs `end`, and calls back at once for the requests that it ended, as users expect of a
    /// cancel or a close. The caller holds the worker's lock.
    pub(crate) fn end_now<T>(&self, end: impl FnOnce() -> T) -> T {
        let earlier = std::mem::take(&mut self.state().core.completions.upcalls);
        let result = end();
        let ended = std::mem::replace(&mut self.state().core.completions.upcalls, earlier);
        for upcall in ended {
            match upcall {
                Upcall::Request(handle) => self.call_back(handle),
                other => self.state().core.completions.upcalls.push_back(other),
            }
        }
        self.state().wake_for_chores();
        result
    }
}
