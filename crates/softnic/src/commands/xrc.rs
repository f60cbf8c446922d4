//! Commands about XRC domains. Those opened with the same file on the same host are one domain.

use std::os::unix::fs::MetadataExt;

use nix::errno::Errno;
use softnic_wire::Reply;

use super::abi::{SrqRequest, XrcSrqRequest};
use super::{Call, Outcome, require};
use crate::device::{Device, Extension, XrcDomain};

impl Device {
    pub(super) fn open_xrc_domain(&mut self, call: &Call) -> Outcome {
        require(!self.options.no_xrc, Errno::EOPNOTSUPP)?;
        let (fd, handle) = (call.core::<i32>(), self.new_number());
        let domain = if fd == -1 {
            XrcDomain::Private(handle)
        } else {
            let path = format!("/proc/{}/fd/{fd}", call.owner.memory.pid());
            let file = std::fs::metadata(path).map_err(|_| Errno::EBADF)?;
            XrcDomain::Shared { host: call.owner.host.0, file: (file.dev(), file.ino()) }
        };
        self.context(call)?.xrc_domains.insert(handle, domain);
        call.respond(handle, ())
    }

    pub(super) fn xrc_domain(&mut self, call: &Call, handle: u32) -> Result<XrcDomain, Errno> {
        self.context(call)?.xrc_domains.get(&handle).copied().ok_or(Errno::EINVAL)
    }

    pub(super) fn close_xrc_domain(&mut self, call: &Call) -> Outcome {
        let handle = call.core();
        let domain = Some(self.xrc_domain(call, handle)?);
        let targets = self.qps.values().map(|qp| (qp.owner, qp.xrc_domain));
        let queues = self.srqs.values().map(|srq| (srq.owner, srq.extension.map(|e| e.domain)));
        let mut members = targets.chain(queues);
        let used = members.any(|(owner, its)| owner.context == call.owner.context && its == domain);
        require(!used, Errno::EBUSY)?;
        self.context(call)?.xrc_domains.remove(&handle);
        Ok(Reply::Done)
    }

    pub(super) fn create_xrc_srq(&mut self, call: &Call) -> Outcome {
        const XRC: u32 = 1;
        let XrcSrqRequest { kind, domain, max_wr, max_sge, xrc_domain, cq, .. } = call.core();
        require(kind == XRC, Errno::EOPNOTSUPP)?;
        call.own(self.cqs.get(&cq), |cq| cq.owner)?;
        let driver = call.driver::<XrcSrqRequest, super::abi::SrqDriverRequest>();
        let extension = Extension {
            domain: self.xrc_domain(call, xrc_domain)?,
            cq,
            user_index: driver.user_index,
        };
        let core = SrqRequest { domain, max_wr, max_sge, ..Default::default() };
        self.add_srq(call, core, driver, Some(extension))
    }
}
