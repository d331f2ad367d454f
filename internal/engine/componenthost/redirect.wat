;; This component wraps wasi:http's outgoing handler. It points a request at the relay, and encodes its target in its
;; path. relay.go fills in the names in braces, and target.go decodes that path.
;;
;; It is a component because the C API cannot call one of wasmtime's own host functions.
(component
  (import "wasi:http/types@0.2.0" (instance $types
    (export "outgoing-request" (type $request (sub resource)))
    (export "request-options" (type $options (sub resource)))
    (export "future-incoming-response" (type (sub resource)))

    (type $scheme' (variant (case "HTTP") (case "HTTPS") (case "other" string)))
    (export "scheme" (type $scheme (eq $scheme')))
    (type $dns-error' (record (field "rcode" (option string)) (field "info-code" (option u16))))
    (export "DNS-error-payload" (type $dns-error (eq $dns-error')))
    (type $tls-alert' (record (field "alert-id" (option u8)) (field "alert-message" (option string))))
    (export "TLS-alert-received-payload" (type $tls-alert (eq $tls-alert')))
    (type $field-size' (record (field "field-name" (option string)) (field "field-size" (option u32))))
    (export "field-size-payload" (type $field-size (eq $field-size')))
    (type $error-code (variant
      (case "DNS-timeout") (case "DNS-error" $dns-error) (case "destination-not-found") (case "destination-unavailable")
      (case "destination-IP-prohibited") (case "destination-IP-unroutable") (case "connection-refused")
      (case "connection-terminated") (case "connection-timeout") (case "connection-read-timeout")
      (case "connection-write-timeout") (case "connection-limit-reached") (case "TLS-protocol-error")
      (case "TLS-certificate-error") (case "TLS-alert-received" $tls-alert) (case "HTTP-request-denied")
      (case "HTTP-request-length-required") (case "HTTP-request-body-size" (option u64))
      (case "HTTP-request-method-invalid") (case "HTTP-request-URI-invalid") (case "HTTP-request-URI-too-long")
      (case "HTTP-request-header-section-size" (option u32)) (case "HTTP-request-header-size" (option $field-size))
      (case "HTTP-request-trailer-section-size" (option u32)) (case "HTTP-request-trailer-size" $field-size)
      (case "HTTP-response-incomplete") (case "HTTP-response-header-section-size" (option u32))
      (case "HTTP-response-header-size" $field-size) (case "HTTP-response-body-size" (option u64))
      (case "HTTP-response-trailer-section-size" (option u32)) (case "HTTP-response-trailer-size" $field-size)
      (case "HTTP-response-transfer-coding" (option string)) (case "HTTP-response-content-coding" (option string))
      (case "HTTP-response-timeout") (case "HTTP-upgrade-failed") (case "HTTP-protocol-error") (case "loop-detected")
      (case "configuration-error") (case "internal-error" (option string))))
    (export "error-code" (type (eq $error-code)))

    (export "[method]request-options.connect-timeout" (func (param "self" (borrow $options)) (result (option u64))))
    (type $self (borrow $request))
    (export "[method]outgoing-request.scheme" (func (param "self" $self) (result (option $scheme))))
    (export "[method]outgoing-request.authority" (func (param "self" $self) (result (option string))))
    (export "[method]outgoing-request.path-with-query" (func (param "self" $self) (result (option string))))
    (export "[method]outgoing-request.set-scheme"
      (func (param "self" $self) (param "scheme" (option $scheme)) (result (result))))
    (export "[method]outgoing-request.set-authority"
      (func (param "self" $self) (param "authority" (option string)) (result (result))))
    (export "[method]outgoing-request.set-path-with-query"
      (func (param "self" $self) (param "path-with-query" (option string)) (result (result))))))
  (alias export $types "outgoing-request" (type $request))
  (alias export $types "request-options" (type $options))
  (alias export $types "future-incoming-response" (type $response))
  (alias export $types "error-code" (type $error-code))
  (type $handle (func (param "request" (own $request)) (param "options" (option (own $options)))
    (result (result (own $response) (error $error-code)))))
  (import "wasi:http/outgoing-handler@0.2.0" (instance $handler (export "handle" (func (type $handle)))))

  ;; The memory has the results of calls at 0 to 127, two constants at 128 and 192, and a heap from 256 on. The heap has room
  ;; for three copies of the longest URI that wasmtime takes, and is emptied for each request. A longer one traps.
  (core module $memory
    (memory (export "memory") 8)
    (global $next (export "next") (mut i32) (i32.const 256))
    ;; Only strings are allocated, which need no alignment.
    (func (export "realloc") (param i32 i32 i32) (param $size i32) (result i32)
      (global.get $next)
      (global.set $next (i32.add (global.get $next) (local.get $size))))
    (data (i32.const 128) "{prefix}")
    (data (i32.const 192) "{address}"))
  (core instance $memory (instantiate $memory))
  (alias core export $memory "memory" (core memory $bytes))
  (alias core export $memory "realloc" (core func $realloc))

  (core func $scheme (canon lower (func $types "[method]outgoing-request.scheme") (memory $bytes) (realloc $realloc)))
  (core func $authority (canon lower (func $types "[method]outgoing-request.authority") (memory $bytes) (realloc $realloc)))
  (core func $path (canon lower (func $types "[method]outgoing-request.path-with-query") (memory $bytes) (realloc $realloc)))
  (core func $set-scheme (canon lower (func $types "[method]outgoing-request.set-scheme") (memory $bytes)))
  (core func $set-authority (canon lower (func $types "[method]outgoing-request.set-authority") (memory $bytes)))
  (core func $set-path (canon lower (func $types "[method]outgoing-request.set-path-with-query") (memory $bytes)))
  (core func $timeout (canon lower (func $types "[method]request-options.connect-timeout") (memory $bytes)))
  (core func $send (canon lower (func $handler "handle") (memory $bytes) (realloc $realloc)))

  (core module $redirect
    (import "memory" "memory" (memory 8))
    (import "memory" "next" (global $next (mut i32)))
    (import "http" "scheme" (func $scheme (param i32 i32)))
    (import "http" "authority" (func $authority (param i32 i32)))
    (import "http" "path" (func $path (param i32 i32)))
    (import "http" "set-scheme" (func $set-scheme (param i32 i32 i32 i32 i32) (result i32)))
    (import "http" "set-authority" (func $set-authority (param i32 i32 i32 i32) (result i32)))
    (import "http" "set-path" (func $set-path (param i32 i32 i32 i32) (result i32)))
    (import "http" "timeout" (func $timeout (param i32 i32)))
    (import "http" "send" (func $send (param i32 i32 i32 i32)))

    (func $append-digit (param $digit i32)
      (i32.store8 (global.get $next)
        (i32.add (local.get $digit) (select (i32.const 0x30) (i32.const 0x57) (i32.lt_u (local.get $digit) (i32.const 10)))))
      (global.set $next (i32.add (global.get $next) (i32.const 1))))

    ;; These append in hex.
    (func $append-byte (param $byte i32)
      (call $append-digit (i32.shr_u (local.get $byte) (i32.const 4)))
      (call $append-digit (i32.and (local.get $byte) (i32.const 15))))

    (func $append (param $from i32) (param $size i32)
      (loop $each-byte
        (if (local.get $size)
          (then
            (call $append-byte (i32.load8_u (local.get $from)))
            (local.set $from (i32.add (local.get $from) (i32.const 1)))
            (local.set $size (i32.sub (local.get $size) (i32.const 1)))
            (br $each-byte)))))

    ;; An option<string> is a flag, an address and a size.
    (func $append-option (param $option i32)
      (if (i32.load8_u (local.get $option))
        (then (call $append (i32.load offset=4 (local.get $option)) (i32.load offset=8 (local.get $option))))))

    ;; A request with another scheme or with no authority is left as it is, for wasmtime to refuse. The connect timeout is at 56.
    (func $redirect (param $request i32)
      (local $scheme i32) (local $path i32)
      (call $scheme (local.get $request) (i32.const 0))
      (call $authority (local.get $request) (i32.const 16))
      (call $path (local.get $request) (i32.const 32))

      ;; The scheme is 0 for HTTP, 1 for HTTPS and 2 for another. The default is HTTPS.
      (local.set $scheme (select (i32.load8_u (i32.const 4)) (i32.const 1) (i32.load8_u (i32.const 0))))
      (if (i32.eq (local.get $scheme) (i32.const 2)) (then (return)))
      (if (i32.eqz (i32.load8_u (i32.const 16))) (then (return)))

      (local.set $path (global.get $next))
      (memory.copy (global.get $next) (i32.const 128) (i32.const {prefix-size}))
      (global.set $next (i32.add (global.get $next) (i32.const {prefix-size})))
      (call $append-byte (local.get $scheme))
      (call $append (i32.const 56) (i32.const 8))
      (call $append-option (i32.const 16))
      (call $append-byte (i32.const 0x2f)) ;; "/"
      (call $append-option (i32.const 32))

      (if (call $set-path (local.get $request) (i32.const 1) (local.get $path) (i32.sub (global.get $next) (local.get $path)))
        (then
          ;; The path is too long. With no authority, wasmtime refuses the request, and does not send it by itself.
          (drop (call $set-authority (local.get $request) (i32.const 0) (i32.const 0) (i32.const 0)))
          (return)))
      (drop (call $set-authority (local.get $request) (i32.const 1) (i32.const 192) (i32.const {address-size})))
      (drop (call $set-scheme (local.get $request) (i32.const 1) (i32.const 0) (i32.const 0) (i32.const 0))))

    (func (export "handle") (param $request i32) (param $has-options i32) (param $options i32) (result i32)
      (global.set $next (i32.const 256))
      ;; An option<u64> is a flag and a value. For none, the value stays 0.
      (i64.store (i32.const 56) (i64.const 0))
      (if (local.get $has-options) (then (call $timeout (local.get $options) (i32.const 48))))
      (call $redirect (local.get $request))
      (call $send (local.get $request) (local.get $has-options) (local.get $options) (i32.const 64))
      (i32.const 64)))

  (core instance $redirect (instantiate $redirect
    (with "memory" (instance $memory))
    (with "http" (instance
      (export "scheme" (func $scheme))
      (export "authority" (func $authority))
      (export "path" (func $path))
      (export "set-scheme" (func $set-scheme))
      (export "set-authority" (func $set-authority))
      (export "set-path" (func $set-path))
      (export "timeout" (func $timeout))
      (export "send" (func $send))))))

  (func (export "handle") (type $handle) (canon lift (core func $redirect "handle") (memory $bytes))))
