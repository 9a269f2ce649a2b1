-- Fails if the caller may not read the state, or could not understand it. It changes nothing.
--
-- Input:  format
-- Result: nil
--include lib/format

return nil
