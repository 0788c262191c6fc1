name: words
stages:
  - name: split
    factory: words.splitter
    next: shout
    stream_to: [shout]
  - name: shout
    factory: words.shouter
    factory_args: {ending: "!"}
    can_accept_stream_before_payload: true
    terminal: true
