defaults: [/training/gpt3/5b@_here_]
