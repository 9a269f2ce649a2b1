-- Fails if the caller may not read the state, or could not understand it. It changes nothing.
return require('transaction').run_unfenced(require('format').refusal)
