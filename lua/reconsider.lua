-- Looks at the held requests again, since room on a mixed backend also comes with time.
--
-- Input:  none
-- Result: nil
--include lib/fence
--include lib/queue/admit

admit()
