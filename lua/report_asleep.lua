-- Has backends count as asleep, whatever their engines make of the command that they are about to get.
--
-- Input:  addresses
--         token         of the caller's turn; see take_turn.lua
--         clears_cache  whether the engines will drop their prefix caches
-- Result: how many of the addresses are done, or the reason for refusing
--include lib/fence
--include lib/fleet/backend

if redis.call('GET', key('sleeper')) ~= input.token then
  return 'a later command has overtaken this one'
end
return change_some(input.addresses, function(address)
  local backend = read_backend(address)
  if backend and backend.health ~= 'unknown' and backend.state ~= 'removed' then
    backend.asleep, backend.stamp = '1', tostring(next_version())
    if input.clears_cache then
      forget_cache(backend)
    end
    save_backend(backend)
  end
end)
