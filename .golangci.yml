version: "2"

linters:
  enable:
    - bodyclose
    - copyloopvar
    - errorlint
    - gocritic
    - gosec
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - unparam
  settings:
    gosec:
      excludes:
        # A shim's job is to open the files and run the programs that it is given.
        - G204
        - G304
        - G702
        - G703
        # Modes are chosen for the containers that must get through them.
        - G301
        - G302
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
    rules:
      - path: _test\.go
        linters: [gosec]

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/bulkhead-runtime/bulkhead]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
