;; A component with no language runtime, which prints "ready" and then sleeps. The benchmarks measure an idle sandbox with it.
(component $idle
  (import "wasi:io/error@0.2.0" (instance $errors (export "error" (type (sub resource)))))
  (alias export $errors "error" (type $error))
  (import "wasi:io/poll@0.2.0" (instance $poll
    (export "pollable" (type $pollable (sub resource)))
    (export "[method]pollable.block" (func (param "self" (borrow $pollable))))))
  (alias export $poll "pollable" (type $pollable))
  (import "wasi:io/streams@0.2.0" (instance $streams
    (export "output-stream" (type $stream (sub resource)))
    (type $cases (variant (case "last-operation-failed" (own $error)) (case "closed")))
    (export "stream-error" (type $stream-error (eq $cases)))
    (export "[method]output-stream.blocking-write-and-flush"
      (func (param "self" (borrow $stream)) (param "contents" (list u8)) (result (result (error $stream-error)))))))
  (alias export $streams "output-stream" (type $stream))
  (import "wasi:cli/stdout@0.2.0" (instance $stdout (export "get-stdout" (func (result (own $stream))))))
  (import "wasi:clocks/monotonic-clock@0.2.0" (instance $clock
    (export "subscribe-duration" (func (param "when" u64) (result (own $pollable))))))

  (core module $data (memory (export "memory") 1) (data (i32.const 0) "ready\n"))
  (core instance $data (instantiate $data))
  (core func $stdout (canon lower (func $stdout "get-stdout")))
  (core func $write (canon lower (func $streams "[method]output-stream.blocking-write-and-flush")
    (memory (core memory $data "memory"))))
  (core func $timer (canon lower (func $clock "subscribe-duration")))
  (core func $block (canon lower (func $poll "[method]pollable.block")))

  (core module $main
    (import "wasi" "stdout" (func $stdout (result i32)))
    (import "wasi" "write" (func $write (param $stream i32) (param $text i32) (param $length i32) (param $result i32)))
    (import "wasi" "timer" (func $timer (param $nanoseconds i64) (result i32)))
    (import "wasi" "block" (func $block (param $pollable i32)))
    (func (export "run") (result i32)
      (call $write (call $stdout) (i32.const 0) (i32.const 6) (i32.const 16))
      (call $block (call $timer (i64.const 86_400_000_000_000)))
      (i32.const 0)))
  (core instance $main (instantiate $main (with "wasi" (instance
    (export "stdout" (func $stdout))
    (export "write" (func $write))
    (export "timer" (func $timer))
    (export "block" (func $block))))))

  (func $run (result (result)) (canon lift (core func $main "run")))
  (instance $run (export "run" (func $run)))
  (export "wasi:cli/run@0.2.0" (instance $run)))
