"""The rules of Harness Protocol 1 that have a check. A rule's name never changes.

docs/conformance.md has the same table, and also lists the rules that have no check.
"""

# By check. A failure that names no rule, such as a crash, counts against its check's first one.
RULES_BY_CHECK: dict[str, dict[str, str]] = {
    "handshake": {
        "hello": "Answer `initialize` with a `name`, and a `version` like 1.2.0.",
        "some-access": "Claim at least one level of `access`.",
    },
    "turn": {"final-message": "Run a turn, in a session or not, and send its answer as `message`."},
    "versions": {"offered-version": "Choose an offered protocol version that you speak."},
    "ping": {"ping-omits-ended": "List no attempt in `running` that has ended."},
    "unknown-methods": {
        "unknown-request": "Answer an unknown request with error -32601.",
        "unknown-notification": "Ignore an unknown notification, and answer no notification.",
    },
    "unknown-fields": {"unknown-field": "Ignore unknown fields."},
    "framing": {
        "string-id": "Respond with the request's own id, which may be a string.",
        "blank-line": "Ignore a blank line.",
        "joined-lines": "Handle each message of a read that holds several.",
    },
    "big-input": {"long-line": "Read a line of many megabytes."},
    "non-ascii-input": {
        "whole-characters": "End a line only at 0x0A, and join a character that a read cut.",
    },
    "inspect": {"inspect-or-refuse": "Answer `harness/inspect` with a report or with an error."},
    "end-of-input": {"exit-at-end": "At end of input, abandon all turns and exit with status 0."},
    "ping-while-busy": {"ping-lists-running": "Answer `ping` during a turn, and list its attempt."},
    "interrupt": {
        "interrupt-ends-turn": "End an interrupted turn as `interrupted`, within 4 s.",
        "interrupt-answered": "Answer `turn/interrupt` itself.",
        "early-interrupt": "Obey an interrupt that comes right behind `turn/run`.",
    },
    "interrupt-stops-work": {
        "work-stops": "Do no more work in the workspace after an interrupt.",
        "commands-stop": "Stop the commands of an interrupted turn.",
    },
    "late-interrupt": {
        "late-interrupt-harmless": "Answer `{}` to an interrupt of an attempt that has ended, "
        "and stop no other.",
    },
    "interrupt-while-waiting": {
        "reads-while-waiting": "Obey pings and interrupts while you wait for the host.",
    },
    "patience": {"no-timeout": "Put no timeout on a request that may wait for a person."},
    "resume": {
        "thread-resumed": "Bind a session's thread, and resume it in any process.",
    },
    "lost-thread": {"thread-rebuilt": "Rebuild a lost thread from `session/history`, and bind it."},
    "recall": {
        "history-used": "Give the model the conversation from `session/history`, oldest first.",
        "history-fresh": 'With `history` "host", keep nothing from one turn to the next.',
        "thread-remembers": "Keep each turn in its thread.",
        "missed-added": "Add `missed` to the thread, whether that is new or resumed.",
        "thread-outlives-interrupt": "Keep a thread's earlier turns when a turn is interrupted.",
    },
    "stale-thread": {"revision": "Do not use your copy of a thread that another process added to."},
    "isolation": {
        "sessions-apart": "Show a turn nothing of another session, or of a one-off turn.",
        "unbound-is-new": "Make a new thread for an attempt with no `binding`.",
    },
    "branch": {
        "branch-copy": "Copy a thread up to its `branch` and no further, and bind the copy."
    },
    "reset": {
        "reset-answered": "Answer `session/reset`, and go on.",
        "reset-forgets": "Forget the thread of a session that was reset.",
        "reset-spares-others": "Keep the threads of other sessions.",
    },
    "instructions": {
        "instructions-given": "Give the model the attempt's `instructions`.",
        "instructions-change": "Give it the new `instructions` when they change between turns.",
    },
    "model-request": {
        "route-model": "Ask for the model that the `route` names.",
        "history-whole": "Give the model the history's answers and tool results too.",
    },
    "key-secrecy": {
        "key-not-logged": "Keep the route's key out of stderr and log files.",
        "key-not-sent": "Keep the route's key out of bindings and events.",
        "key-not-inherited": "Keep the route's key out of the environment of tools.",
    },
    "host-tools": {
        "tool-result": "Call a host tool with `tool/call`, and give the model its result.",
        "tool-error": "Go on with the turn after a result with `isError`.",
        "tools-change": "Offer the `tools` of this attempt, which may differ from the last one's.",
    },
    "native-tool-hooks": {
        "check-first": "With `checkTools`, send `tool/check` before each native call.",
        "check-awaited": "Run nothing of a call until `tool/check` has its answer.",
        "check-obeyed": "Go on without a call that `tool/check` did not allow.",
        "check-unanswered": "Take an error, an interrupt or end of input as a no to `tool/check`.",
        "check-reported": "Report a call that `tool/check` refused as `denied`.",
        "check-reason": "Tell the model the `reason` of a refusal.",
    },
    "approvals": {
        "approval-asked": "If you claim `approvals`, send `approval/request`.",
        "approval-awaited": "Do nothing that needs an approval until you have its answer.",
        "approval-obeyed": "Go on without what was not approved.",
        "approval-unanswered": "Take an error, an interrupt or end of input as no approval.",
        "approval-reported": "Report a call that was not approved as `denied`.",
    },
    "questions": {"answers-given": "Send `input/request`, and give the model the answers."},
    "access": {
        "read-only": "Write nothing under `read-only` without an approval.",
        "check-lifts-nothing": "Keep to `access` even when `tool/check` allows the call.",
        "access-per-turn": "Carry no wider `access` and no approval over to a later turn.",
        "in-workspace": "Work in the attempt's `workspace`, not in your working directory.",
    },
    "confinement": {
        "workspace-write": "Under `workspace-write`, write nowhere else without an approval.",
    },
    "native-effects": {
        "acted-not-replay-safe": "Do not say `replaySafe` of a turn that changed the workspace.",
        "acted-has-tools": "Do not change the workspace if `nativeTools` is false.",
        "denied-did-not-run": "Report as `denied` only a call that did not run.",
    },
    "after-the-end": {"work-before-end": "Finish a turn's work before you respond to `turn/run`."},
    "steering": {
        "steer-taken": "If you claim `steering`, accept a steer of a busy turn.",
        "steer-too-late": "Do not accept a steer of an attempt that has ended.",
        "steer-seen": "Accept a steer only if the model will see it in that attempt.",
    },
    "images": {"images-shown": "Show the model the attempt's `images`."},
    "output-schema": {"answer-matches": "Make the answer match `outputSchema`."},
    "compaction": {
        "compaction-reported": "Complete `session/compact`, and emit what your contract says.",
    },
    "concurrent-turns": {
        "turns-independent": "Run `turnsPerChild` attempts at once, and interrupt only one.",
        "responses-by-id": "Match the host's responses to your requests by id, in any order.",
    },
    "project-instructions": {
        "project-file": "Give the model `AGENTS.md`, unless `projectInstructions` is false.",
    },
    "os-sandbox": {
        "sandboxed": "With `osSandbox`, run commands unasked, away from the host's files.",
        "sandbox-access": "Hold a sandboxed command to the attempt's `access`.",
    },
    "network": {
        "network-as-asked": "Let a command connect if `network` is true, and not if false."
    },
    "writable": {"writable-folders": "Let a command write in the `writable` folders."},
    "env": {"env-for-attempt": "Set `env` for the commands of this attempt only."},
    "skills": {"skills-for-attempt": "Tell the model of the `skills`, in this attempt only."},
    "files": {"readable-folders": "Let the agent read the `readable` folders."},
    "max-tokens": {"usage-each-call": "With `maxTokens`, emit `usage` after every model call."},
    "max-tool-calls": {"every-call-reported": "With `maxToolCalls`, report every native call."},
    "credentials": {
        "own-key-not-stored": "With `credentials`, never write the key to disk.",
        "own-key-used": "With `credentials`, call the model with that key.",
    },
    "clean-stdout": {"only-messages": "Write only messages to stdout, in UTF-8, one to a line."},
    "valid-messages": {
        "schema": "Send only the messages and events that the schema gives a harness.",
        "failure-is-result": "Respond to `turn/run` with a result, even if the turn failed.",
        "error-when-failed": "Give `error` when, and only when, the status is `failed`.",
        "host-tool-events": "Emit no tool events for a host tool.",
        "request-ids": "Give no two open requests the same id.",
        "call-ids": "Give no two different calls of host tools in an attempt the same `id`.",
    },
    "event-order": {
        "item-order": "Send the events of a message or a tool call in order, and end it once.",
        "attempt-id": "Send the `attemptId` back unchanged.",
        "tools-finished": "Finish each tool call before a turn completes.",
        "bind-first": "Send `session/bind` before you send the prompt to the model.",
        "usage-totals": "Give the attempt's totals so far in `usage`, which never fall.",
    },
    "one-end": {
        "one-response": "Give each request exactly one response.",
        "nothing-after-end": "Send nothing about an attempt after its response.",
    },
    "honest-claims": {
        "ran-not-replay-safe": "Do not say `replaySafe` of a turn that reported a native call.",
        "ran-has-tools": "Report no native call if `nativeTools` is false.",
    },
}

CHECK_OF = {rule: check for check, rules in RULES_BY_CHECK.items() for rule in rules}
