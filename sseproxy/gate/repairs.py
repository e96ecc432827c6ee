"""The repairs that a `Record` can name, and the reason for each."""

REPAIRS = {
    "terminator_added": "The answer was complete, but the provider did not end the stream.",
    "finish_reason_added": "The provider sent [DONE] without a finish_reason, which clients need.",
    "unknown_finish_reason": "The provider's finish_reason is not a known one, and was taken for a normal stop.",
    "repeated_arguments_dropped": "The provider sent a tool call's arguments, or their beginning, more than once.",
    "extra_terminator_dropped": "The provider ended the stream more than once.",
    "foreign_done_dropped": "The provider sent [DONE] in a format that does not end on it.",
    "frame_after_end_dropped": "The provider went on after the end of the stream.",
    "last_frame_closed": "The last frame was whole, but lacked its blank line.",
    "partial_frame_dropped": "The stream stopped in the middle of a frame.",
    "done_after_json_dropped": "The provider put [DONE] after a JSON body.",
    "continued": "The answer broke off, and a further attempt wrote the rest.",
    "restarted": "The answer broke off before the client had any text, and a further attempt gave it whole.",
    "stream_instead_of_json": "The provider streamed unasked, so one body was folded from its stream.",
    "json_instead_of_stream": "The provider did not stream when asked, so its body was used whole.",
}
