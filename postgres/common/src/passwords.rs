//! Keeps passwords out of messages about a command line.

use std::ffi::OsString;

/// A message may quote an argument that was in the wrong place, or the value of an option.
pub fn hide(mut message: String, arguments: &[OsString]) -> String {
    for argument in arguments.iter().map(|argument| argument.to_string_lossy()) {
        let option = argument.split_once('=').filter(|(name, _)| name.starts_with("--"));
        let value = option.map_or(&*argument, |(_, value)| value);
        let has_user_info = value.split_once(':').is_some_and(|(_, rest)| rest.contains('@'));
        if (value.contains("password") && value.contains('='))
            || value.contains("://")
            || has_user_info
        {
            let quoted = format!("{value:?}");
            message = message.replace(&quoted, "\"...\"").replace(value, "...");
        }
    }
    message
}
