//! The examples' progress bar.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub fn bar(message: &'static str, bytes: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg:9} {wide_bar} {decimal_bytes}/{decimal_total_bytes}");
    let bar = ProgressBar::new(bytes as u64).with_style(style.expect("the template is valid"));
    bar.with_message(message).with_finish(ProgressFinish::AndLeave)
}
