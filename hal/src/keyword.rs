//! Enums that users name in words, in the environment or on a command line.

/// An enum whose variants have fixed names. It is not for other crates to implement.
pub trait Keyword: Copy + 'static {
    /// What the words name, for error messages: "data type".
    const WHAT: &'static str;
    /// Every variant, in order of declaration.
    const ALL: &'static [Self];

    /// The variant's name.
    fn name(self) -> &'static str;

    /// Finds the variant named `text`, ignoring letter case and outer spaces.
    fn parse(text: &str) -> Result<Self, UnknownKeyword> {
        let variants = || Self::ALL.iter().copied();
        variants().find(|variant| variant.name().eq_ignore_ascii_case(text.trim())).ok_or_else(
            || UnknownKeyword {
                what: Self::WHAT,
                given: text.to_owned(),
                known: variants().map(Self::name).collect(),
            },
        )
    }
}

/// A word that names no variant. The message lists those that do.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown {what} {given:?}; expected one of {}", known.join(", "))]
pub struct UnknownKeyword {
    what: &'static str,
    given: String,
    known: Vec<&'static str>,
}

/// Defines a `u8` enum that is a [`Keyword`], prints as its name and parses from it.
///
/// Variants count from 0. Their numbers travel between ranks, so add new ones at the end.
#[doc(hidden)]
#[macro_export]
macro_rules! keywords {
    (
        $(#[$meta:meta])*
        $visibility:vis enum $name:ident ($what:literal) {
            $($(#[$variant_meta:meta])* $variant:ident = $word:literal,)+
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(u8)]
        $visibility enum $name {
            $($(#[$variant_meta])* $variant,)+
        }

        impl $crate::Keyword for $name {
            const WHAT: &'static str = $what;
            const ALL: &'static [Self] = &[$(Self::$variant,)+];

            fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)+
                }
            }
        }

        impl ::std::fmt::Display for $name {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                f.pad($crate::Keyword::name(*self))
            }
        }

        impl ::std::str::FromStr for $name {
            type Err = $crate::UnknownKeyword;

            fn from_str(text: &str) -> ::std::result::Result<Self, Self::Err> {
                $crate::Keyword::parse(text)
            }
        }
    };
}

#[cfg(test)]
mod tests {
    use crate::Operator;

    #[test]
    fn parsing_ignores_case_and_outer_spaces() {
        assert_eq!(" SuM\t".parse(), Ok(Operator::Sum));
    }

    #[test]
    fn a_bad_word_lists_the_good_ones() {
        assert_eq!(
            "plus".parse::<Operator>().unwrap_err().to_string(),
            "unknown operator \"plus\"; expected one of sum, prod, max, min, and, or, xor"
        );
    }
}
