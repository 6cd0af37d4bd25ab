//! What `--version` and the running agent say of this build.

use proxy_common::LAYOUT_VERSION;

pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
pub const COMMIT: &str = env!("SOCKLB_COMMIT");
pub const VERSION: &str =
    concat!(env!("CARGO_PKG_VERSION"), " (commit ", env!("SOCKLB_COMMIT"), ", layout 1)");
const _: () = assert!(LAYOUT_VERSION == 1, "VERSION names the layout");
