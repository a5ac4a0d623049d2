//! Examples of each syntax. `tests/secrets` checks generated ones through every output.

use super::*;

/// Marks the expected ranges in the examples.
const RANGE_DELIMITERS: [char; 2] = ['«', '»'];

/// Returns `text` with `ranges` between [`RANGE_DELIMITERS`].
fn mark_ranges(text: &str, ranges: Vec<std::ops::Range<usize>>) -> String {
    let mut marked = text.to_owned();
    for range in ranges.into_iter().rev() {
        marked.insert(range.end, RANGE_DELIMITERS[1]);
        marked.insert(range.start, RANGE_DELIMITERS[0]);
    }
    marked
}

/// Asserts that exactly the marked ranges of each example are found, and that a second redaction changes nothing.
#[track_caller]
fn assert_examples(examples: &[&str]) {
    let mut failures = Vec::new();
    for &expected in examples {
        let text = expected.replace(RANGE_DELIMITERS, "");
        let actual = mark_ranges(&text, find_secrets(text.as_bytes()));
        let redacted = redact_secrets(text.as_bytes());
        if actual != expected {
            failures.push(format!("expected {expected:?}\n   found {actual:?}"));
        } else if redact_secrets(&redacted) != redacted {
            failures.push(format!("a second redaction changes {:?}", String::from_utf8_lossy(&redacted)));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn finds_values_in_json() {
    assert_examples(&[
        r#"{"id":1,"api_key": "«a\"b»","x":2}"#,
        "{\n  \"password\" :\n  \"«abc»\",\n  \"id\" : 1\n}",
        r#"{"credentials": «{"user": "a}", "key": ["b"]}», "pin": «1234», "use_password": true}"#,
        r#"{"request": "{\"password\": \"«a\\\"b»\", \"id\": 1}", "id": 2}"#,
        r#"{"request": "{\u0022pass\u0077ord\u0022:\u0022«abc»\u0022}"}"#,
        r#"{"pass\u0077ord": "«abc»", "url": "amqp:\/\/app:«abc»@host"}"#,
        r#"{"label": "Enter your password:", "Password (old)": "«abc»"}"#,
        r#"[{"name": "DB_PASSWORD", "value": "«abc»"}, {"name": "DB_HOST", "value": "db"}]"#,
        r#"[{"Value": "«abc»", "Key": "token"}, {"type": "password", "label": "x"}]"#,
        r#"[["Authorization", "«abc»"], ["worker", "--password", "«abc»"], ["users.reset_password", "7"]]"#,
        r#"{"kty": "RSA", "n": "abc", "d": "«abc»"}"#,
        r#"{"id": 1, "auth": «{"user": "ab»"#,
    ]);
}

#[test]
fn finds_values_in_markup() {
    assert_examples(&[
        "<login><user>a</user><password>«a<b»</password><id>1</id></login>",
        r#"<wsse:Password Type="«text»">«abc»</wsse:Password><id/>"#,
        "<auth>«<auth>a</auth><key><![CDATA[b]]></key>»</auth><id/>",
        r#"<connection user="a" password="«a b»" host="h"/>"#,
        r#"<add key="ApiKey" value="«abc»"/><add key="Host" value="h"/>"#,
        r#"<property name="password">«abc»</property>"#,
        "<key>Password</key>\n<string>«abc»</string>",
        "&lt;password&gt;«abc»&lt;/password&gt;",
        "<data>{&quot;token&quot;:&quot;«abc»&quot;}</data>",
        "<password>«ab»",
        "--b\r\nContent-Disposition: form-data; name=\"password\"\r\n\r\n«abc»\r\n--b--",
    ]);
}

#[test]
fn finds_values_in_forms_and_uris() {
    assert_examples(&[
        "amqp://app:«s3cret»@host:5672/vh",
        "amqp://app:«p@ss/word»@host",
        "redis://:«pw»@a,redis://:«pw2»@b",
        "('amqp://app:«s3c»...', 1)",
        "https://«0123456789abcdef0123»@host/1",
        "app:«abc»@tcp(db:3306)/shop",
        "worker app:«abc»@broker:5672/vh",
        "amqps://h?password=«abc»&verify",
        "user[password]=«a+b%21»&user[name]=a",
        "user%5Bpassword%5D=«abc»&id=1",
        "credentials[key]=«abc»&id=1",
        "https://h/o?X-Amz-Credential=«a%2Fb»&X-Amz-Signature=«abc» expired",
        "https://h/c?sv=2020&sig=«a%3D»&se=1",
        "https://h/f?code=«0123456789abcdefg»&key=name",
        "next=amqp%3A%2F%2Fapp%3A«abc»%40host",
        "host=a;Password=«b c»;User Id=c",
        "Endpoint=sb://h/;SharedAccessKey=«a+b=»;EntityPath=q",
    ]);
}

#[test]
fn finds_values_in_line_formats() {
    assert_examples(&[
        "[db]\npassword = «a b; c=d»\nhost = h",
        "HOST=h\nSTRIPE_KEY=«a b»\nROUTING_KEY=orders",
        "[credentials]\n«user = a\nkey = b»\n\n[other]\nid = 1",
        "db:\n  credentials:\n    «user: a\n    key: b»\n  host: h",
        "tokens:\n«- a\n- b»\nid: 1",
        "secret: «|\n  a\n\n  b»\nid: 1",
        "env:\n- name: DB_PASSWORD\n  value: «abc»\n- name: HOST",
        "password = \"\"\"«a\"b\nc»\"\"\"\nid = 1",
        "password: '«it''s»'\nid: 1",
        "Authorization: «Basic abc»\r\nHost: h",
        "Cookie: «a=b; c=d»\r\nAPI key: «abc»",
        "level=info token=«abc» user=a",
        "machine h login a password «swordfish»",
        "port 6379\nrequirepass «swordfish»\n",
        "user,password,id\na,«b»,1\nc,«\"d,e\"»,2\n",
    ]);
}

#[test]
fn finds_values_in_debug_formats() {
    assert_examples(&[
        "{'auth': «('app', 'a)b')», 'id': 1, 'token': None}",
        "{'password': «b'abc'», 'id': 1}",
        "Login(user='a', password='«it's»', id=1)",
        "[('password', '«abc»'), ('id', '1')]",
        "(<HTTPBasicAuth(«'a', 'b'»)>, 1)",
        r#"{:password=>"«abc»", "token"=>«["a"]», id: 1}"#,
        r#"#<User @password="«abc»", @auth=«#<Login @a={"b"=>1} @c="d">», @id=1>"#,
        "{User:a Password:«abc» Auth:«{Name:a Key:b}» Id:1}",
        "map[id:1 token:«abc»]",
        r#"main.Login{Password:"«abc»", Auth:«&main.Pair{A:"a", B:"b"}», Id:1}"#,
        "Login[user=a, password=«two words», credentials=«Pair(a=1, b=2)»]",
        "Login { User = a, Auth = «Pair { A = 1, B = 2 }», Password = «a, b» }",
        r#"Login { password: «Some("abc")», id: 1 }"#,
        r#"[{password,«<<"abc">>»},{id,1}]"#,
        r#"a:2:{s:8:"password";s:3:"«a"b»";s:2:"id";i:1;}"#,
        "Array\n(\n    [password] => «a b»\n    [id] => 1\n)",
        r#"('{\"password\": \"«abc»\"}', 1)"#,
    ]);
}

#[test]
fn finds_values_in_command_lines() {
    assert_examples(&[
        "worker.py --password «abc» --queue jobs",
        "worker.py --api-key=«abc» jobs --token '«a b»'",
        "java -Ddb.password=«abc» -jar a.jar",
        "curl -u app:«abc» -H 'Authorization: «Digest a=b, c=d»' https://h",
        "mysql -h db -p«abc» shop",
        "redis-cli -a «abc» -p 6379",
        "rabbitmqctl add_user app «abc»",
        "CREATE USER a IDENTIFIED BY '«abc»'",
        "ALTER ROLE a WITH PASSWORD '«abc»';",
        "tool /password:«hunter2» /quiet",
    ]);
}

#[test]
fn finds_tokens_inside_text() {
    assert_examples(&[
        "«Bearer abc»",
        "('https://h/', '«bearer abc»')",
        "expired token «eyJh.eyJz.c2ln» at noon",
        "sent Basic «YXBwOmFiYw==» twice",
        "push with «ghp_0123456789abcdefghij» failed",
        "https://«hooks.slack.com/services/T0/B0/0123456789abcdef»",
        "key\n-----BEGIN RSA PRIVATE KEY-----\n«abc\ndef»\n-----END RSA PRIVATE KEY-----\n",
        "-----BEGIN PRIVATE KEY-----\n«ab»",
        "data «eyJwYXNzd29yZCI6ImFiYyJ9» and eyJpZCI6MX0=",
        "your password is «swordfish» now",
        "rejected token «9944b09199c62bcf» for user a",
        "login failed, password: «correct horse» was refused",
    ]);
}

#[test]
fn finds_values_that_are_not_adjacent_to_their_name() {
    assert_examples(&[
        "{'password': '«a b '\n             'c»',\n 'id': 1}",
        r#"["curl", "-u", "app:«abc»", "https://h"]"#,
        "['sshpass', '-p', '«abc»'] ['mysql', '-p«abc»']",
        r#"{"op": "replace", "oldValue": "«a»", "path": "/password", "value": "«b»"}"#,
        "[Password, «a b»], [Id, 1]",
        "<td>Password</td><td>«abc»</td>",
        r#"<add value="«abc»" key="Password"/>"#,
        "<b>Password:</b> «abc»",
        "Password for user app: «swordfish»",
        "Incorrect API key provided: «Zq7h0rse9xK»",
        "Password:\n«swordfish»",
        "INSERT INTO users (password, name) VALUES «('a', 'b')»",
        "ENV DB_PASSWORD «swordfish»",
        "jdbc:oracle:thin:scott/«tiger»@db:1521/shop",
        "header=«Bearer+abc»",
    ]);
}

#[test]
fn keeps_text_without_credentials() {
    assert_examples(&[
        "http://host:8080/users/a@b.c",
        "('amqp://host:5672', 'a@b.c')",
        "token:refresh",
        "user:password:reset",
        "auth.token.created",
        "orders.keyJob.run.now",
        "asiaPacificOrderEvents.task-scheduler-notifications",
        "mkdir -p dir",
        "docker run -u 1000:1000 -p 8080:80 app",
        "usage: login <password> [options], returns List<Token>",
        "at com.acme.TokenService.getToken(TokenService.java:42)",
        "com.acme.TokenExpiredException: clock skew",
        "-----BEGIN CERTIFICATE-----\nabc\n-----END CERTIFICATE-----",
        r#"{"author": "a", "routing_key": "b", "design": {"bypass": 1}, "key": "c"}"#,
        r#"Bearer realm="shop", Bearer token expired"#,
    ]);
}

#[test]
fn classifies_sensitive_names() {
    let sensitive = "Authorization x-api-key PASSWORD access_token X-Auth Set-Cookie db_pass PGPASS dbPw pw signing_key \
        Private.Key X-Hub-Signature-256 OPENAI_KEY my-secret-2 pass_phrase shared-access-policy JSESSIONID cardPin";
    for name in sensitive.split(' ') {
        assert!(is_sensitive_name(name.as_bytes()), "{name}");
    }
    let harmless = "author tenant x-death routing-keys passive design bypass spin key ROUTING_KEY partition_key";
    for name in harmless.split(' ') {
        assert!(!is_sensitive_name(name.as_bytes()), "{name}");
    }
}

#[test]
fn prefix_that_ends_within_a_credential_hides_its_start() {
    for expected in
        ["amqp://app:«12»", "id «eyJhb»", "a «ghp_01»", r#"{"token": "«ab»"#, "http://h:80/a", r#"{"key": "a"#]
    {
        let text = expected.replace(RANGE_DELIMITERS, "");
        assert_eq!(mark_ranges(&text, find_secrets_in_part(text.as_bytes(), false)), expected);
    }
}

#[test]
fn binary_data_with_a_sensitive_name_is_one_credential() {
    for bytes in [&b"\x81\xa8password\xa3abc"[..], b"\xa1cpwdcabc", b"\x80\x04\x8c\x04auth\x94\x8c\x03abc"] {
        assert_eq!(&*redact_secrets(bytes), REDACTION_PLACEHOLDER.as_bytes(), "{}", bytes.escape_ascii());
    }
    assert!(find_secrets(b"\x81\xa6author\xa3abc").is_empty());
}

#[test]
fn finds_each_erlang_binary_in_reply_text() {
    for expected in
        [r#"{«<<1,2>>»,atom,«<<"a>>\"b">>»} here"#, "[{«<<2,3...»", "octets = <<>>: large", "<<URGENT>> restart"]
    {
        let text = expected.replace(RANGE_DELIMITERS, "");
        assert_eq!(mark_ranges(&text, find_erlang_binaries(text.as_bytes())), expected);
    }
}
