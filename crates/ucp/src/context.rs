//! The context: the features, settings and windows that its workers share.

use std::{
    ffi::{c_char, c_uint},
    mem::MaybeUninit,
};

use drainline::Windows;

use crate::{
    abi::*,
    config::{Config, Settings},
    logger,
    request::{self, Shape},
    status::Status,
    text::{self, Name, Stream, Text},
};

const FEATURES: u64 =
    UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP;

const LACKING: [(u64, &str); 2] =
    [(UCP_FEATURE_STREAM, "UCP_FEATURE_STREAM"), (UCP_FEATURE_AM, "UCP_FEATURE_AM")];

/// Reads a field of a parameter block, if its mask has the bit.
macro_rules! given {
    ($params:ident.$field:ident, $bit:expr) => {
        ($params.field_mask & $bit != 0).then(|| $params.$field)
    };
}
pub(crate) use given;

pub struct Context {
    pub settings: Settings,
    pub shape: Shape,
    pub features: u64,
    pub windows: Windows,
    name: Name,
}

impl Context {
    fn new(params: &ucp_params, config: &Config) -> Result<Self, Status> {
        let features = given!(params.features, UCP_PARAM_FIELD_FEATURES).unwrap_or(0);
        if let Some((_, name)) = LACKING.iter().find(|(bit, _)| features & bit != 0) {
            return Err(Status::unsupported(name));
        }
        if features & !FEATURES != 0 {
            return Err(Status::unsupported(format_args!("feature {:#x}", features & !FEATURES)));
        }
        let shape = Shape::new(
            given!(params.request_size, UCP_PARAM_FIELD_REQUEST_SIZE).unwrap_or(0),
            given!(params.request_init, UCP_PARAM_FIELD_REQUEST_INIT).flatten(),
            given!(params.request_cleanup, UCP_PARAM_FIELD_REQUEST_CLEANUP).flatten(),
        )?;
        // SAFETY: the caller gives a string there.
        let name = given!(params.name, UCP_PARAM_FIELD_NAME).map(|name| unsafe { Text::new(name) });
        Ok(Self {
            settings: config.resolve()?,
            shape,
            features,
            windows: Windows::new(),
            name: text::name(name),
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version(major: &mut c_uint, minor: &mut c_uint, release: &mut c_uint) {
    (*major, *minor, *release) = (UCP_API_MAJOR, UCP_API_MINOR, 0);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version_string() -> *const c_char {
    concat!("1.13.0 (drainline ", env!("CARGO_PKG_VERSION"), ")\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_lib_query(attr: &mut ucp_lib_attr) -> Status {
    if attr.field_mask & UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL != 0 {
        attr.max_thread_level = UCS_THREAD_MODE_MULTI;
    }
    Status::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_init_version(
    major: c_uint,
    _minor: c_uint,
    params: &ucp_params,
    config: Option<&Config>,
    out: &mut MaybeUninit<Box<Context>>,
) -> Status {
    logger::start();
    if major != UCP_API_MAJOR {
        return Status::unsupported(format_args!("version {major} of the UCP interface"));
    }
    let context = Context::new(params, config.unwrap_or(&Config::from_environment("")));
    Status::of(context.map(|context| _ = out.write(Box::new(context))))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_cleanup(_: Box<Context>) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_context_query(context: &Context, attr: &mut ucp_context_attr) -> Status {
    if attr.field_mask & UCP_ATTR_FIELD_REQUEST_SIZE != 0 {
        attr.request_size = request::HEADER_SIZE;
    }
    if attr.field_mask & UCP_ATTR_FIELD_THREAD_MODE != 0 {
        attr.thread_mode = UCS_THREAD_MODE_MULTI;
    }
    if attr.field_mask & UCP_ATTR_FIELD_MEMORY_TYPES != 0 {
        attr.memory_types = 1 << UCS_MEMORY_TYPE_HOST;
    }
    if attr.field_mask & UCP_ATTR_FIELD_NAME != 0 {
        attr.name = context.name;
    }
    Status::OK
}

/// Open MPI parses these lines, so they have UCX's shape.
#[unsafe(no_mangle)]
extern "C" fn ucp_context_print_info(context: &Context, stream: Stream) {
    stream.print("# UCP context of drainline\n");
    for (n, resource) in context.settings.resources().iter().enumerate() {
        stream.print(&format!("# resource {n} : md {n} dev {n} flags -- {resource}\n"));
    }
}
