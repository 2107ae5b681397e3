run: {name: pile, time_limit: "4:00:00", node_array_size: 30, array: "${..file_numbers}"}
dataset: pile
download_the_pile: true
the_pile_url: https://mirror.example.com/pile/
file_numbers: 0-1
download_vocab_url: https://mirror.example.com/gpt2/vocab.json
rm_downloaded: true
