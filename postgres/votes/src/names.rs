//! Names of standbys, as people write them.

use std::collections::BTreeSet;

use syncrep::{Lint, Member, Method, Policy};

/// PostgreSQL cuts an `application_name` to this many bytes.
const LONGEST_NAME: usize = 63;

/// Such a list usually takes votes away, so a name that could never match is an error.
#[derive(Clone, Debug, Default)]
pub struct NameList {
    written: Vec<String>,
    /// In lower case, both whole and as PostgreSQL would cut them.
    matching: BTreeSet<String>,
}

impl NameList {
    /// Names are written as in a policy, with commas between them.
    pub fn from_setting(text: &str) -> Result<Self, String> {
        Self::parse(text).map(|(names, _)| names)
    }

    /// On a command line, where the shell takes quotes away, a name needs none. One that is surely a slip
    /// is refused, since nobody may be there to read a warning.
    pub fn from_argument(text: &str) -> Result<Self, String> {
        let quoted = |name: &str| match name.trim() {
            name if name.contains('"') || name == "*" => name.to_owned(),
            name => Policy::quote(name).to_string(),
        };
        let has_quoted_comma = text.split(',').any(|part| part.matches('"').count() % 2 == 1);
        let list = text.split(',').map(quoted).collect::<Vec<_>>().join(",");
        let (names, list) = Self::parse(if has_quoted_comma { text } else { &list })?;
        if let Some(lint) = list.lint().iter().find(|it| !matches!(it, Lint::RepeatedName(_))) {
            return Err(lint.to_string());
        }
        match names.iter().find(|name| name.starts_with('\'')) {
            Some(name) => Err(format!("{name:?} has single quotes: leave them out")),
            None => Ok(names.clone()),
        }
    }

    /// A plain list reads as the policy `FIRST 1`.
    fn parse(text: &str) -> Result<(Self, Policy), String> {
        let list: Policy = text.parse().map_err(|error| format!("{error}"))?;
        let not_a_list = || String::from("expected names with commas between them, and no *");
        if list.method().is_some_and(|method| method != Method::First(1)) {
            return Err(not_a_list());
        }
        let mut names = Self::default();
        for member in list.members() {
            let Member::Name(name) = member else { return Err(not_a_list()) };
            if !name.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
                return Err(format!(
                    "PostgreSQL rewrites {name:?}, which is not printable ASCII: give the name that \
                     pg_stat_replication shows"
                ));
            }
            names.extend([name]);
        }
        Ok((names, list))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.matching.contains(&name.to_ascii_lowercase())
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.written.iter().map(String::as_str)
    }

    /// The names of all these lists.
    pub fn union(lists: &[Self]) -> Self {
        let mut all = Self::default();
        all.extend(lists.iter().flat_map(Self::iter).map(String::from));
        all
    }

    fn extend(&mut self, names: impl IntoIterator<Item = String>) {
        for name in names {
            let lower = name.to_ascii_lowercase();
            self.matching.extend([lower[..lower.len().min(LONGEST_NAME)].to_owned(), lower]);
            self.written.push(name);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_argument_gives_the_clean_names_or_the_cause() {
        for text in ["pg-1,b", " pg-1 , b\r\n", r#""pg-1", b"#, r#"pg-1,"b""#] {
            let names = NameList::from_argument(text).unwrap();
            assert_eq!(Vec::from_iter(names.iter()), ["pg-1", "b"], "{text}");
            assert!(names.contains("PG-1"));
        }
        for (text, cause) in [
            (r#""pg-1,pg-2""#, "is one name"),
            ("'pg-1'", "single quotes"),
            ("“pg-1”", "not printable ASCII"),
            ("*", "no *"),
            ("a,", "empty"),
            ("", "empty"),
            ("\"a", "quote"),
        ] {
            let error = NameList::from_argument(text).unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
