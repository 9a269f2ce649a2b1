-- Replaces what is applied over the flags.
--
-- Input:  applied    the Applied of proxy/config/applied.py; it has a `file` if it is from one
--         caller     text for people
--         version    optional: the one that it must replace
--         is_forced  whether a file counts that has been applied before
--         is_starting  whether the file is the one that the caller started with
--         is_repeat  whether that has been 'superseded' before
-- Result: the version in force; 'outdated'; for such a file that a later one replaced, 'superseded'
--         while a replica may have the later one and else 'reverted'; or the reason for refusing
--include lib/fence
--include lib/fleet/adopt
--include lib/queue/admit
--include lib/queue/ordering

local new, stored = input.applied, read_hash(key('config'))
local version, is_file = tonumber(stored.version) or 0, new.file ~= ''
local earlier = stored.earlier_files or ''

local function is_file_in_use()
  for id, file in pairs(read_hash(key('files'))) do
    if file == stored.file and redis.call('EXISTS', key('replica', id)) == 1 then
      return true
    end
  end
  return input.is_repeat and is_recovering()
end

if is_file then
  redis.call('HSET', key('files'), replica, new.file)
end
if input.version and input.version ~= version then
  return 'outdated'
elseif is_file and new.file == stored.file and (new.config == stored.config or not input.is_forced) then
  return version
elseif input.is_starting and not input.is_forced and string.find(earlier, new.file, 1, true) then
  return is_file_in_use() and 'superseded' or 'reverted'
elseif cjson.decode(new.rules).has_tenants and has_first_release() then
  return 'tenants cannot be applied while a replica of the first release is alive; finish the upgrade'
end

new.earlier_files = is_file and string.sub((stored.file or '') .. ' ' .. earlier, 1, 20 * 65) or earlier
new.version, new.file = math.max(next_version(), version + 1), is_file and new.file or stored.file or ''
store_applied(new)
update_ordering()
admit()
publish({ event = 'config', version = new.version, cause = 'by ' .. input.caller })
return new.version
