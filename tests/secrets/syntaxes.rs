//! Writes records as serializers, loggers and shells do. It shares no code and no table with the recognizer.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::registry::SecretRegistry;
use crate::support::rng::SeededRng;

/// The value of the field after the credential. Redaction must leave it readable.
pub const ORDINARY_VALUE: &str = "eastern7";
const SENSITIVE_NAMES: [&str; 14] = [
    "password",
    "db pass",
    "client secret",
    "api key",
    "access token",
    "private key",
    "signing key",
    "credentials",
    "auth",
    "user pwd",
    "pass phrase",
    "x auth token",
    "secret access key",
    "authorization",
];
/// The punctuation of a secret in a syntax that escapes or quotes it.
const ANY_PUNCTUATION: &str = " !\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~";
/// The punctuation of a secret in a syntax that writes it as it is.
const UNQUOTED_PUNCTUATION: &str = "!#$%&*+-./@^_|~";

enum Node {
    Text(String),
    List(Vec<Node>),
    Record(Vec<(String, Node)>),
}

/// A syntax of nested brackets. In `field`, `N` stands for the name and `V` for the value.
struct BracketSyntax {
    record: [&'static str; 2],
    list: [&'static str; 2],
    field: &'static str,
    delimiter: &'static str,
    quote: Option<char>,
}

const fn define_syntax(
    record: [&'static str; 2],
    list: [&'static str; 2],
    field: &'static str,
    delimiter: &'static str,
    quote: Option<char>,
) -> BracketSyntax {
    BracketSyntax { record, list, field, delimiter, quote }
}

const BRACKET_SYNTAXES: [BracketSyntax; 14] = [
    // JSON: compact, with spaces, and as Jackson indents it.
    define_syntax(["{", "}"], ["[", "]"], "\"N\":V", ",", Some('"')),
    define_syntax(["{", "}"], ["[", "]"], "\"N\": V", ", ", Some('"')),
    define_syntax(["{\n  ", "\n}"], ["[ ", " ]"], "\"N\" : V", ",\n  ", Some('"')),
    // Python: a dict and a dataclass.
    define_syntax(["{", "}"], ["(", ")"], "'N': V", ", ", Some('\'')),
    define_syntax(["Job(", ")"], ["[", "]"], "N=V", ", ", Some('\'')),
    // Ruby: hashes with string and symbol keys, and an object.
    define_syntax(["{", "}"], ["[", "]"], "\"N\"=>V", ", ", Some('"')),
    define_syntax(["{", "}"], ["[", "]"], ":N => V", ", ", Some('"')),
    define_syntax(["#<Job ", ">"], ["[", "]"], "@N=V", ", ", Some('"')),
    // Go: `%+v`, a map, and `%#v`.
    define_syntax(["{", "}"], ["[", "]"], "N:V", " ", None),
    define_syntax(["map[", "]"], ["[", "]"], "N:V", " ", None),
    define_syntax(["main.Job{", "}"], ["[]string{", "}"], "N:V", ", ", Some('"')),
    // Java: a map and a record. .NET: a record.
    define_syntax(["{", "}"], ["[", "]"], "N=V", ", ", None),
    define_syntax(["Job[", "]"], ["[", "]"], "N=V", ", ", None),
    define_syntax(["Job { ", " }"], ["[", "]"], "N = V", ", ", None),
];

impl BracketSyntax {
    fn write_node(&self, node: &Node) -> String {
        let ([start, end], items): (_, Vec<_>) = match node {
            Node::Text(text) => return self.quote.map_or_else(|| text.clone(), |quote| quote_text(text, quote)),
            Node::List(items) => (self.list, items.iter().map(|item| self.write_node(item)).collect()),
            Node::Record(fields) => (self.record, fields.iter().map(|field| self.write_field(field)).collect()),
        };
        format!("{start}{}{end}", items.join(self.delimiter))
    }

    fn write_field(&self, (name, value): &(String, Node)) -> String {
        self.field.strip_suffix('V').unwrap().replace('N', name) + &self.write_node(value)
    }
}

fn quote_text(text: &str, quote: char) -> String {
    let escaped = text.replace('\\', "\\\\").replace(quote, &format!("\\{quote}")).replace('\n', "\\n");
    format!("{quote}{}{quote}", escaped.replace('\r', "\\r"))
}

fn escape_xml(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn encode_percent(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(text, RESERVED).to_string()
}

fn write_xml(name: &str, node: &Node) -> String {
    let content = match node {
        Node::Text(text) => escape_xml(text),
        Node::List(items) => items.iter().map(|item| write_xml("item", item)).collect(),
        Node::Record(fields) => fields.iter().map(|(name, value)| write_xml(name, value)).collect(),
    };
    format!("<{name}>{content}</{name}>")
}

fn write_yaml(node: &Node, indentation: &str) -> String {
    let nested_indentation = format!("{indentation}  ");
    match node {
        Node::Text(text) => format!(" {text}"),
        Node::List(items) => {
            items.iter().map(|item| format!("\n{indentation}-{}", write_yaml(item, &nested_indentation))).collect()
        }
        Node::Record(fields) => {
            let write_field = |(name, value): &(String, Node)| {
                format!("\n{indentation}{name}:{}", write_yaml(value, &nested_indentation))
            };
            fields.iter().map(write_field).collect()
        }
    }
}

/// Generates texts that contain secrets.
pub struct TextGenerator<'a> {
    pub rng: &'a mut SeededRng,
    pub secrets: &'a mut SecretRegistry,
}

impl TextGenerator<'_> {
    /// Returns a sensitive name in a random case and with a random separator.
    pub fn create_name(&mut self) -> String {
        let separator = self.rng.choose(&["", "_", "-", "."]);
        let style = self.rng.next_below(4);
        let spell_word = |word: &str| match style {
            0 => word.to_uppercase(),
            1 => word[..1].to_uppercase() + &word[1..],
            2 => word[..1].to_owned() + &word[1..].to_uppercase(),
            _ => word.to_owned(),
        };
        self.rng.choose(&SENSITIVE_NAMES).split(' ').map(spell_word).collect::<Vec<_>>().join(separator)
    }

    /// Returns a value of up to `depth` levels, all of whose texts are secret.
    fn create_secret_node(&mut self, punctuation: &str, depth: usize) -> Node {
        let kind = if depth == 0 { 0 } else { self.rng.next_below(4) };
        let mut create_child = || self.create_secret_node(punctuation, depth.saturating_sub(1));
        match kind {
            2 => Node::List(vec![create_child(), create_child()]),
            3 => Node::Record(vec![("first".into(), create_child()), ("second".into(), create_child())]),
            _ => Node::Text(self.secrets.create_secret(self.rng, punctuation)),
        }
    }

    fn create_record(&mut self, punctuation: &str) -> Node {
        let mut fields = vec![(self.create_name(), self.create_secret_node(punctuation, 2))];
        fields.push(("region".into(), Node::Text(ORDINARY_VALUE.into())));
        if self.rng.is_one_in(2) {
            fields.insert(0, ("id".into(), Node::Text("7".into())));
        }
        let record = Node::Record(fields);
        if self.rng.is_one_in(3) { Node::Record(vec![("options".into(), record)]) } else { record }
    }

    /// Returns a text in a syntax without nesting, from a template and the function that escapes its secret.
    fn create_flat_text(&mut self) -> String {
        type Escape = fn(&str) -> String;
        let quote_for_shell: Escape = |text| format!("'{}'", text.replace('\'', r"'\''"));
        let templates: [(&str, &str, Escape); 19] = [
            ("id=7&{name}={secret}&region={ordinary}", ANY_PUNCTUATION, encode_percent),
            ("user[{name}]={secret}&region={ordinary}", ANY_PUNCTUATION, encode_percent),
            ("https://host/file?{name}={secret}&region={ordinary}", ANY_PUNCTUATION, encode_percent),
            ("https://host/file?X-Amz-Signature={secret}&region={ordinary}", ANY_PUNCTUATION, encode_percent),
            ("amqps://app:{secret}@host/{ordinary}", "!#$%&*+-./:@^_|~", str::to_owned),
            ("[db]\n{name} = {secret}\nregion = {ordinary}\n", ANY_PUNCTUATION, str::to_owned),
            ("ID=7\n{name}={secret}\nREGION={ordinary}", ANY_PUNCTUATION, str::to_owned),
            ("Host: a\r\n{name}: {secret}\r\nRegion: {ordinary}\r\n", ANY_PUNCTUATION, str::to_owned),
            ("Server=a;{name}={secret};Region={ordinary}", UNQUOTED_PUNCTUATION, str::to_owned),
            ("level=info {name}={secret} region={ordinary}", UNQUOTED_PUNCTUATION, str::to_owned),
            ("<db id=\"7\" {name}=\"{secret}\" region=\"{ordinary}\"/>", ANY_PUNCTUATION, escape_xml),
            ("<add key=\"{name}\" value=\"{secret}\"/><region>{ordinary}</region>", ANY_PUNCTUATION, escape_xml),
            ("worker --{name} {secret} --region {ordinary}", ANY_PUNCTUATION, quote_for_shell),
            ("worker --{name} {secret} --region {ordinary}", UNQUOTED_PUNCTUATION, str::to_owned),
            ("worker --{name}={secret} {ordinary}", UNQUOTED_PUNCTUATION, str::to_owned),
            ("refused eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhIn0.{secret} in {ordinary}", "-_", str::to_owned),
            ("sent Bearer {secret} to {ordinary}", "-._~+/", str::to_owned),
            ("cloned with ghp_{secret} in {ordinary}", "", str::to_owned),
            (
                "-----BEGIN EC PRIVATE KEY-----\n{secret}\n-----END EC PRIVATE KEY-----\n{ordinary}",
                "+/\n",
                str::to_owned,
            ),
        ];
        let (template, punctuation, escape) = self.rng.choose(&templates);
        let text = template.replace("{name}", &self.create_name()).replace("{ordinary}", ORDINARY_VALUE);
        text.replace("{secret}", &escape(&self.secrets.create_secret(self.rng, punctuation)))
    }

    /// Returns a text with a recognizable secret, and with [`ORDINARY_VALUE`] after it.
    pub fn create_plain_text(&mut self) -> String {
        match self.rng.next_below(8) {
            0 => write_xml("job", &self.create_record(ANY_PUNCTUATION)),
            1 => write_yaml(&self.create_record(" ,;=&'\"{}[]"), "").split_off(1),
            2..5 => self.create_flat_text(),
            _ => {
                let syntax = &BRACKET_SYNTAXES[self.rng.next_below(BRACKET_SYNTAXES.len())];
                let punctuation = if syntax.quote.is_some() { ANY_PUNCTUATION } else { UNQUOTED_PUNCTUATION };
                syntax.write_node(&self.create_record(punctuation))
            }
        }
    }

    /// Returns a result of [`Self::create_plain_text`] inside up to two other syntaxes.
    pub fn create_embedded_text(&mut self) -> String {
        let mut text = self.create_plain_text();
        for _ in 0..self.rng.next_below(3) {
            text = match self.rng.next_below(6) {
                0 => serde_json::json!({ "input": text }).to_string(),
                // This is how .NET escapes a string in JSON.
                1 => serde_json::json!([text])
                    .to_string()
                    .replace("\\\\", "\\u005C")
                    .replace("\\\"", "\\u0022")
                    .replace('<', "\\u003C"),
                2 => format!("({}, 1)", quote_text(&text, '\'')),
                3 => format!("<input>{}</input>", escape_xml(&text)),
                4 => format!("https://host/?input={}", encode_percent(&text)),
                _ => format!("cannot process:\n{text}\nretrying"),
            };
        }
        text
    }
}
