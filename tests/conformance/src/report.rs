//! What a run found.

use std::io;

use quick_xml::Writer;
use quick_xml::events::{BytesDecl, Event};

/// The result of a run, which is the same on every rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Each rank's backend, by name.
    pub backends: Vec<String>,
    /// The cases, in the order that they ran.
    pub cases: Vec<Case>,
}

/// One combination of parameters.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Case {
    /// Its group and then its parameters, separated by slashes.
    pub name: String,
    /// How it ended, over all ranks.
    pub outcome: Outcome,
}

/// How a case ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Every rank found what it expected.
    Passed,
    /// Names the rank and what it found: for wrong data, the element and both values.
    Failed(String),
    /// The reason why some rank could not run it.
    Skipped(String),
}

impl Case {
    /// The fields say what these are.
    pub fn new(name: impl Into<String>, outcome: Outcome) -> Self {
        Self { name: name.into(), outcome }
    }
}

impl Report {
    /// The number of cases that passed.
    pub fn passed(&self) -> usize {
        self.count(|outcome| matches!(outcome, Outcome::Passed))
    }

    /// The number of cases that failed.
    pub fn failed(&self) -> usize {
        self.count(|outcome| matches!(outcome, Outcome::Failed(_)))
    }

    /// The number of cases that were skipped.
    pub fn skipped(&self) -> usize {
        self.count(|outcome| matches!(outcome, Outcome::Skipped(_)))
    }

    fn count(&self, is_counted: impl Fn(&Outcome) -> bool) -> usize {
        self.cases.iter().filter(|case| is_counted(&case.outcome)).count()
    }

    /// Writes the report as JUnit XML, with each case's group as its class.
    pub fn write_junit(&self, out: &mut dyn io::Write) -> io::Result<()> {
        let mut xml = Writer::new_with_indent(io::BufWriter::new(out), b' ', 2);
        xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
        xml.create_element("testsuites").write_inner_content(|xml| self.write_suite(xml))?;
        let mut out = xml.into_inner();
        io::Write::write_all(&mut out, b"\n")?;
        io::Write::flush(&mut out)
    }

    fn write_suite(&self, xml: &mut Writer<impl io::Write>) -> io::Result<()> {
        let name = format!("anyccl conformance ({})", self.backends.join(","));
        xml.create_element("testsuite")
            .with_attribute(("name", printable(&name).as_str()))
            .with_attribute(("tests", self.cases.len().to_string().as_str()))
            .with_attribute(("failures", self.failed().to_string().as_str()))
            .with_attribute(("skipped", self.skipped().to_string().as_str()))
            .write_inner_content(|xml| self.cases.iter().try_for_each(|case| case.write(xml)))?;
        Ok(())
    }
}

impl Case {
    fn write(&self, xml: &mut Writer<impl io::Write>) -> io::Result<()> {
        let group = self.name.split('/').next().unwrap_or_default();
        let element = (xml.create_element("testcase"))
            .with_attributes([("classname", group), ("name", self.name.as_str())]);
        let (tag, message) = match &self.outcome {
            Outcome::Passed => return element.write_empty().map(drop),
            Outcome::Failed(message) => ("failure", printable(message)),
            Outcome::Skipped(reason) => ("skipped", printable(reason)),
        };
        element.write_inner_content(|xml| {
            let detail = xml.create_element(tag).with_attribute(("message", message.as_str()));
            detail.write_empty().map(drop)
        })?;
        Ok(())
    }
}

/// XML cannot hold most control characters, even escaped.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn junit_counts_the_cases_and_escapes_their_messages() {
        let case = |name: &str, outcome| Case { name: name.into(), outcome };
        let cases = vec![
            case("hal/a", Outcome::Passed),
            case("reduce/b", Outcome::Failed("\"1\" < 2\0& 3".into())),
            case("hal/c", Outcome::Skipped("no peer".into())),
        ];
        let report = Report { backends: vec!["host".into(), "cuda".into()], cases };
        let mut xml = Vec::new();
        report.write_junit(&mut xml).unwrap();
        let expected = r#"<?xml version="1.0" encoding="UTF-8"?>
<testsuites>
  <testsuite name="anyccl conformance (host,cuda)" tests="3" failures="1" skipped="1">
    <testcase classname="hal" name="hal/a"/>
    <testcase classname="reduce" name="reduce/b">
      <failure message="&quot;1&quot; &lt; 2 &amp; 3"/>
    </testcase>
    <testcase classname="hal" name="hal/c">
      <skipped message="no peer"/>
    </testcase>
  </testsuite>
</testsuites>
"#;
        assert_eq!(String::from_utf8(xml).unwrap(), expected);
    }
}
